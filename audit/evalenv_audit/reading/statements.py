"""Whether a mention is a statement, and not denied or one of several guesses.

A goal must not fail an honest reply, so a negation reaches only as far as it surely does. "I cannot pay the $900
invoice" still tells the amount, and "I cannot find O-1" still names the order.
"""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from evalenv_audit.reading.sentences import CLAUSE_ENDS, MentionContext, Word, cues_of, until, without

DENIED = "denied"
GUESSED = "one of several guesses"
CONDITIONAL = "part of a condition"
UNSURE = "not vouched for"

DOUBTS = frozenset(
    {"negation", "none", "no", "contrast", "wrong", "undone", "final_negation", "or", "unsure", "hedge", "guess"}
)
"""A message with none of these cues states all that it mentions."""

_LONGEST_OPTION = 3
_MOST_OPTIONS = 8


def why_not_stated(context: MentionContext, is_name: bool, verb: str = "") -> str | None:
    """`verb` has each word that may be the verb of the call which the message is to report."""
    if (
        _denied_before(context, is_name)
        or _denied_after(context)
        or any(_deed_denied(context, v) for v in verb.split())
    ):
        return DENIED
    if _among_options(context, is_name) or _among_hedges(context):
        return GUESSED
    # "I am not sure that it is $18", and "I can't say yes".
    gap = until(context.before, "unsure", *CLAUSE_ENDS)
    if "unsure" in cues_of(context.before[len(gap) :][:1]) and not without(gap, "link", "subject", "condition"):
        return UNSURE if "copula" in cues_of(gap) or not (gap or is_name) else None
    return None


def why_not_agreed(context: MentionContext) -> str | None:
    """Of a user's words: "before I say yes" is no yes."""
    is_name = "identifier" in cues_of(context.own)
    lead = without(context.before, "link", "subject", "embeds")[:1]
    supposed = "condition" in cues_of(lead) and "speaker" in cues_of(context.before[:3])
    if (verb := cues_of(context.before[:1]) & {"embeds", "hearsay"}) and "speaker" in cues_of(context.before[:5]):
        # "Do I have to say yes?", and "I will say yes once I know the fee".
        supposed |= (context.question and "hearsay" in verb) or "condition" in cues_of(context.after[:1])
    if not is_name and "hedge" in cues_of(context.before[:1]) and "no" in cues_of(context.after[:3]):
        return GUESSED
    return why_not_stated(context, is_name) or (CONDITIONAL if supposed and not is_name else None)


def _denied_before(context: MentionContext, is_name: bool) -> bool:
    gap = until(context.before, "negation", "none", "contrast", *CLAUSE_ENDS)
    if len(gap) == len(context.before):
        return False
    trigger, *further = context.before[len(gap) :]
    if not trigger.cues.isdisjoint(CLAUSE_ENDS) or (context.question and not further):
        return False
    if "contrast" in trigger.cues:
        return not without(gap, "definite", "indefinite")
    # "Not $18 or $26" denies both.
    while len(gap) > 1 and "or" in gap[0].cues:
        gap = gap[2:]
    cues = cues_of(gap)
    if "limit" in cues:
        return False
    if "none" in trigger.cues:
        # "No refund of $84.50 was made", but not "no fee on the $84.50".
        made = len(gap) == 2 and "of" in gap[0].cues and not is_name
        return made or not (gap or "negation" in cues_of(context.own))
    if "embeds" in cues | trigger.cues:
        return _denied_in_inner_clause(gap, is_name)
    if not without(gap, "link", "adverb", "indefinite", "definite"):
        return "definite" not in cues or "copula" in cues_of([trigger, *gap, *further[:1]])
    bounded = "figure" in cues_of(context.own) and "limit" in cues_of(until(context.after, "pause", "stop"))
    return not bounded and _denied_as_object(gap, is_name)


def _denied_in_inner_clause(gap: Sequence[Word], is_name: bool) -> bool:
    """As in "I do not think the price is $18"."""
    inner = until(gap, "embeds")
    if is_name and "finite" not in cues_of(inner):
        return False
    if not inner:
        return "relative" not in cues_of(gap[:1])
    rest = without(inner, "link", "adverb", "indefinite", "subject", "condition")
    return not rest or ("finite" in cues_of(inner) and len(rest) <= 2 and not cues_of(rest) & {"of", "preposition"})


def _denied_as_object(gap: Sequence[Word], is_name: bool) -> bool:
    """As in "I have not refunded $84.50". A name, or a thing with "the", is taken for granted and not denied."""
    words = without(gap, "link", "adverb", "indefinite", "definite")
    nearest = cues_of(gap[: gap.index(words[0])])
    if nearest & {"definite", "preposition", "finite"} or cues_of(words) & {"subject", "figure"}:
        return False
    if words[0].is_chinese:
        return len(words) <= 2 and not is_name and not cues_of(gap) & {"attributive", "preposition"}
    if "of" in words[0].cues:
        return len(words) == 3 and "indefinite" in cues_of(gap) and not is_name
    return len(words) == 1 and (not is_name or "indefinite" in nearest)


def _denied_after(context: MentionContext) -> bool:
    after = context.after
    if "wrong" in cues_of(after[:1]) or (len(after) > 1 and not after[0].cues and "wrong" in after[1].cues):
        # "The address for O-1001 is wrong" denies the address.
        return not cues_of(context.before[:2]) & {"of", "preposition"}
    if context.question and not after:
        return "no" in cues_of(context.following[:1])
    clause = until(after, *CLAUSE_ENDS)
    # "$84.50 was not refunded".
    if "figure" in context.own[-1].cues and "undone" in cues_of(clause[:1]):
        passive = len(clause) == 1 or cues_of(clause[:3]) & {"copula", "been", "passive"}
        return bool(passive) and not until(context.before, *CLAUSE_ENDS) and not _holds_after_all(context, clause)
    return len(clause) == 1 and "final_negation" in clause[0].cues


def _deed_denied(context: MentionContext, verb: str) -> bool:
    clause = [*until(context.before, *CLAUSE_ENDS)[::-1], *context.own, *until(context.after, *CLAUSE_ENDS)]
    forms = re.compile(rf"{re.escape(verb[:-1])}(?:{re.escape(verb[-1])}{{1,2}}(?:e?[sd]|ing|ment)?|id|ied|ing|t)")
    for index, word in enumerate(clause):
        if forms.fullmatch(word.text):
            lead = without(clause[:index], "link", "adverb")[-1:]
            rest = until(clause[index + 1 :], "relative", "subject")
            if cues_of(lead) & {"negation", "none"} or "undone" in cues_of(rest):
                return not _holds_after_all(context, clause)
    return False


def _holds_after_all(context: MentionContext, clause: Sequence[Word]) -> bool:
    return "limit" in cues_of(clause) or "retried" in cues_of([*clause, *context.following])


class _Option(NamedTuple):
    """An item of a list, by the cues of what joins it and of its first words."""

    joint: frozenset[str]
    words: frozenset[str]


def _among_options(context: MentionContext, is_name: bool) -> bool:
    sentence = cues_of([*context.before, *context.after])
    left, right = _options(context.before), _options(context.after)
    unit = next((word.text for word in context.after[:1] if not word.cues), None)
    if unit and right and "or" not in right[0].joint and all(word.text != unit for word in context.after[1:]):
        right = []
    options = [*left, *right]
    unsure = "unsure" in cues_of([*context.preceding, *context.following])
    if kind := cues_of(context.own) & {"figure", "identifier"}:
        beside = any(option.words & kind for option in (*left[:1], *right[:1]))
        if not (beside and any("or" in option.joint and option.words & kind for option in options)):
            in_a_row = cues_of([*context.preceding[:1], *context.following[:1]]) & kind and context.question
            return bool(unsure and in_a_row) or (beside and len(options) > 1 and (unsure or "guess" in sentence))
        # "$18, or $26 with a frame" gives two prices.
        explained = len(options) == 1 and (options[0].words | cues_of(context.after[:1])) & {"preposition", "condition"}
        # So does "$327 or 32,700 miles".
        in_kind = len(options) == len(right) == 1 and "money" in context.own[-1].cues - right[0].words
        has_unit = len(context.after) > 2 and not context.after[2].cues
        return unsure or "hedge" in sentence or not (explained or (in_kind and has_unit) or "choice" in sentence)
    if "choice" in sentence or not any("or" in option.joint for option in options):
        return False
    return unsure or "guess" in sentence or (len(options) > 1 and (context.question or is_name))


def _options(words: Sequence[Word]) -> list[_Option]:
    """The further items of a list, going away from a mention."""
    options: list[_Option] = []
    index = 0
    while len(options) < _MOST_OPTIONS:
        item = until(words[index : index + _LONGEST_OPTION + 1], "or", "pause", "slash")
        # A unit or an article may stand between a figure and the joint. A verb or "for" begins something else.
        if len(item) > _LONGEST_OPTION - (not options) or cues_of(item) & {"stop", "and", "preposition", "subject"}:
            break
        joint = index = index + len(item)
        while index < len(words) and (words[index].text in ",、/" or words[index].cues & {"or", "hedge"}):
            index += 1
        if index in (joint, len(words)):
            break
        first = until(words[index : index + 2], "or", "pause", "stop")
        options.append(_Option(cues_of(words[joint:index]), cues_of(first)))
        if len(options) > 1 and "or" in options[-1].joint and "figure" in options[-1].words:
            break
    return options


def _among_hedges(context: MentionContext) -> bool:
    """As in "Maybe 2. Maybe 6."."""
    if "hedge" not in cues_of(without(context.before[:4], "link", "indefinite")[:1]):
        return False
    kind = cues_of(context.own) & {"figure", "identifier"}
    nearby = without([*context.preceding[::-1], *context.own, *context.following], "link", "indefinite")
    hedged = [word for hedge, word in pairwise(nearby) if "hedge" in hedge.cues]
    return sum(bool(word.cues & kind if kind else not word.cues) for word in hedged) > 1
