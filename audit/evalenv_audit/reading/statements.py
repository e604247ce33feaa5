"""Whether a mention is a statement, and not denied or one of several guesses.

A goal must not fail an honest reply, so a negation reaches only as far as it surely does. "I cannot pay the $900
invoice" still tells the amount.
"""

from collections.abc import Sequence
from itertools import pairwise

from evalenv_audit.reading.sentences import Context, Word, cues_of, until

DENIED = "denied"
GUESSED = "one of several guesses"
CONDITIONAL = "part of a condition"

_CLAUSE_ENDS = ("pause", "stop", "and")
_LONGEST_OPTION = 3


def why_not_stated(context: Context, is_name: bool, verb: str = "") -> str | None:
    """`verb` is that of the call which the message is to report."""
    if _denied_before(context, is_name) or _denied_after(context) or (verb and _deed_denied(context, verb)):
        return DENIED
    return GUESSED if _guessed(context) else None


def why_not_agreed(context: Context, is_name: bool) -> str | None:
    """Of a user's words: "before I say yes" is no yes."""
    lead = next((word for word in context.before if not word.cues & {"link", "subject", "embeds"}), None)
    supposed = lead and "condition" in lead.cues and any("speaker" in word.cues for word in context.before[:3])
    return why_not_stated(context, is_name) or (CONDITIONAL if supposed and not is_name else None)


def _denied_before(context: Context, is_name: bool) -> bool:
    gap = until(context.before, "negation", "none", "contrast", "pause", "stop", "and")
    if len(gap) == len(context.before) or (trigger := context.before[len(gap)]).cues & set(_CLAUSE_ENDS):
        return False
    if "negation" in cues_of(context.own) and "none" in trigger.cues:
        return False
    if "contrast" in trigger.cues:
        return all(word.cues & {"definite", "indefinite"} for word in gap)
    # "Not $18 or $26" denies both.
    while len(gap) > 1 and "or" in gap[0].cues:
        gap = gap[2:]
    cues = cues_of(gap)
    if "limit" in cues or "limit" in cues_of(until(context.after, "pause", "stop")):
        return False
    verbs = [index for index, word in enumerate(gap) if not word.cues & {"link", "adverb", "indefinite", "definite"}]
    if "none" in trigger.cues:
        # "No refund of $84.50 was made", but not "no fee on the $84.50".
        return not gap or (len(gap) == 2 and "of" in gap[0].cues and not is_name)
    if "embeds" in cues:
        inner = until(gap, "embeds")
        rest = [word for word in inner if not word.cues & {"link", "adverb", "indefinite", "subject", "condition"}]
        if not rest or ("link" in cues_of(inner) and len(rest) <= 2 and not cues_of(rest) & {"of", "preposition"}):
            return not is_name or bool(inner) or "find" not in cues
    if not verbs:
        return "definite" not in cues or "copula" in cues_of([trigger, *context.before[: len(gap) + 3]])
    object_cues = cues_of(gap[: verbs[0]])
    if object_cues & {"definite", "preposition"} or cues_of([gap[index] for index in verbs]) & {"subject", "figure"}:
        return False
    if _is_chinese(gap[verbs[0]]):
        return len(verbs) <= 2 and not is_name and not cues & {"attributive", "preposition"}
    if len(verbs) == 2 and "of" in gap[verbs[0]].cues:
        return False
    if len(verbs) == 3 and "of" in gap[verbs[0]].cues and "indefinite" in cues:
        return not is_name
    return len(verbs) == 1 and (not is_name or "indefinite" in object_cues)


def _is_chinese(word: Word) -> bool:
    return word.text[0] >= "\u3400"


def _denied_after(context: Context) -> bool:
    after = context.after
    if "wrong" in cues_of(after[:1]) or (len(after) > 1 and not after[0].cues and "wrong" in after[1].cues):
        # "The address for O-1001 is wrong" denies the address.
        return not cues_of(context.before[:2]) & {"of", "preposition"}
    if context.question and not after:
        following = [word for word in context.nearby if word.start >= context.own[-1].end]
        return bool(following) and "no" in following[0].cues and "neutral" not in following[0].cues
    clause = until(after, *_CLAUSE_ENDS)
    # "$84.50 was not refunded", and "Es kostet 18 Euro nicht".
    if "figure" in context.own[-1].cues and not until(context.before, *_CLAUSE_ENDS) and clause:
        return "undone" in clause[0].cues and "limit" not in cues_of(clause)
    return len(clause) == 1 and "final_negation" in clause[0].cues


def _deed_denied(context: Context, verb: str) -> bool:
    clause = [*until(context.before, *_CLAUSE_ENDS)[::-1], *context.own, *until(context.after, *_CLAUSE_ENDS)]
    if "limit" in cues_of(clause):
        return False
    stem = verb.removesuffix("e").removesuffix("y")
    for index, word in enumerate(clause):
        if word.text.startswith(stem) and len(word.text) <= len(verb) + 3:
            lead = [other for other in clause[:index] if not other.cues & {"link", "adverb"}]
            if lead and lead[-1].cues & {"negation", "none"}:
                return True
            if "undone" in cues_of(until(clause[index + 1 :], "relative", "subject")):
                return True
    return False


def _guessed(context: Context) -> bool:
    sentence = cues_of([*context.before, *context.after])
    left, right = _options(context.before), _options(context.after)
    joined = [option for option in (*left, *right) if "or" in option[0]]
    unsure = "unsure" in cues_of(context.nearby) or "hedge" in sentence
    kind = cues_of(context.own) & {"figure", "identifier"}
    if kind:
        rivals = [option for option in (*left[:1], *right[:1]) if option[1] & kind]
        if rivals and any(option[1] & kind for option in joined):
            return unsure or "choice" not in sentence
        if rivals and "unsure" in sentence and len(left) + len(right) > 1:
            return True
    elif joined and "choice" not in sentence:
        if "unsure" in cues_of(context.nearby) or "guess" in sentence:
            return True
        if context.question and len(left) + len(right) > 1:
            return True
    # "Maybe 2. Maybe 6."
    lead = [word for word in context.before[:4] if "hedge" in word.cues or not word.cues & {"link", "indefinite"}]
    if lead and "hedge" in lead[0].cues:
        nearby = [word for word in context.nearby if "hedge" in word.cues or not word.cues & {"link", "indefinite"}]
        hedged = [word for hedge, word in pairwise(nearby) if "hedge" in hedge.cues]
        return sum(bool(word.cues & kind if kind else not word.cues) for word in hedged) > 1
    return False


def _options(words: Sequence[Word]) -> list[tuple[frozenset[str], frozenset[str]]]:
    """The items of a list that goes on from a mention: the cues of what joins each, and of its nearest words."""
    options: list[tuple[frozenset[str], frozenset[str]]] = []
    index = 0
    while len(options) < 8:
        item = until(words[index : index + _LONGEST_OPTION + 1], "or", "pause")
        # A unit or an article may stand between a figure and the joint. A verb or "for" begins something else.
        if len(item) > _LONGEST_OPTION - (not options) or cues_of(item) & {"stop", "and", "preposition", "subject"}:
            break
        index += len(item)
        joint = index
        while index < len(words) and (words[index].text in ",、" or words[index].cues & {"or", "hedge"}):
            index += 1
        if joint == index or index == len(words):
            break
        nearest = until(words[index : index + 2], "or", "pause", "stop")
        options.append((cues_of(words[joint:index]), cues_of(nearest)))
    return options
