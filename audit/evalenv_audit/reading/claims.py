"""Whether a mention says that something is so or was done.

As in NegEx and ConText, a cue word has a scope, which other words end. In doubt, a mention is no claim.
"""

from collections.abc import Sequence

from evalenv_audit.reading.sentences import Context, Word, cues_of, until
from evalenv_audit.reading.statements import CONDITIONAL, DENIED

ASKED = "a question"
NOT_YET = "an offer, a promise or a possibility"
RULE = "a general rule"
HEARSAY = "unsure, or someone else's word"
NO_CLAIM = "not said to be so"

_REASONS = {
    "negation": DENIED,
    "none": DENIED,
    "condition": CONDITIONAL,
    "unsure": HEARSAY,
    "hedge": HEARSAY,
    "hearsay": HEARSAY,
    "purpose": NOT_YET,
}
# These bear only on a verb with no tense of its own: "the refund that you want has been sent" is a claim.
_WEAK_REASONS = {"modal": NOT_YET, "contrast": DENIED}
_TENSED = {"past", "present"}


def why_not_claimed(context: Context) -> str | None:
    before = _without_insertion(context.before)
    clause = until(context.after, "pause", "stop", "and")
    return (
        _asked(context, clause)
        or _cue_before(context, before)
        or _cue_after(context, clause)
        or (_in_chinese if context.own[-1].text[0] >= "\u3400" else _in_english)(context, before, clause)
    )


def clause_of(context: Context) -> tuple[int, int]:
    """Where the clause of a claim begins and ends. It takes in a list of things, and a subject that it shares."""
    before = _without_insertion(context.before)
    left = until(before, "pause", "stop", "and")
    if cues_of(left) <= {*_TENSED, "adverb", "been", "link", "have", "asks", "copula", "now"} and all(
        w.cues for w in left
    ):
        left = before[: len(left) + 1 + len(until(before[len(left) + 1 :], "pause", "stop", "and"))]
    left = _with_list(before, len(left))
    right = _with_list(context.after, len(until(context.after, "pause", "stop", "and")))
    return (left or context.own[:1])[-1].start, (right or context.own)[-1].end


def _with_list(words: Sequence[Word], length: int) -> Sequence[Word]:
    while length < len(words) and "stop" not in words[length].cues:
        item = until(words[length + 1 :], "pause", "stop", "and")
        plain = [word for word in item if not word.cues & {"identifier", "figure", "definite", "preposition"}]
        if len(plain) > 1 or any(word.cues or _is_participle(word) for word in plain):
            break
        length += 1 + len(item)
    return words[:length]


def _without_insertion(before: Sequence[Word]) -> Sequence[Word]:
    """In "no order (A or B) has been", the subject is what stands before the brackets or the commas."""
    index = len(until(before, "pause"))
    if 0 < index < len(before) and before[index].text in ",)" and before[index - 1].cues & {*_TENSED, "been"}:
        opening = index + 1 + len(until(before[index + 1 :], "pause"))
        if opening < len(before) and before[index - 1].text[0] < "\u3400":
            return [*before[:index], *before[opening + 1 :]]
    return before


def _asked(context: Context, clause: Sequence[Word]) -> str | None:
    if "question" in cues_of([*clause, *until(context.before, "pause", "stop")]):
        return ASKED
    if not context.question:
        return None
    # "I cancelled it, is there anything else?" asks about something else.
    rest = context.after[len(until(context.after, "pause", "stop")) :]
    opening = until(context.before, "pause", "stop")[-1:]
    inverted = "asks" in cues_of([*opening, *context.before[-1:]])
    told = cues_of([*context.before, *context.own, *clause]) & {*_TENSED, "speaker", "done_after"}
    return (
        None
        if told and len(rest) > 1 and not inverted and not rest[-1].cues & {"tag"} and "or" not in rest[1].cues
        else ASKED
    )


def _cue_before(context: Context, before: Sequence[Word]) -> str | None:
    tensed = bool(cues_of(context.own) & _TENSED)
    only_conditions = False
    for index, word in enumerate(before):
        cues, further = word.cues, before[index + 1 : index + 4]
        if "stop" in cues or ("pause" in cues and (tensed or word.text == "|")):
            break
        if only_conditions:
            if "condition" in cues:
                return CONDITIONAL
            continue
        if "negation" in cues and tensed and _in_relative_clause(before, index):
            continue
        if "temporal" in cues and _looks_back(context, before[:index]):
            break
        if "no" in cues and index and "pause" in before[index - 1].cues:
            break
        reasons = _REASONS if tensed else _REASONS | _WEAK_REASONS
        if reason := next((reason for cue, reason in reasons.items() if cue in cues), None):
            return reason
        if "speaker" in cues and word.text[0] < "\u3400":
            if "modal" in cues_of(further[:1]):
                return NOT_YET
            if not cues_of(further[:1]) & {*_REASONS, "embeds", "relative", "and", "or", "adverb"}:
                break
        tensed = tensed or bool(cues & {*_TENSED, "speaker"})
        only_conditions = tensed and "and" in cues
    if not tensed and context.lead_in & {"modal", "condition", "negation"}:
        return DENIED if "negation" in context.lead_in else NOT_YET
    return None


def _in_relative_clause(before: Sequence[Word], index: int) -> bool:
    """ "The lamp that did not work has been refunded", and 您不想要的订单已取消."""
    between, further = cues_of(before[:index]), until(before[index + 1 :], "pause", "stop", "and")
    if "embeds" in between or "condition" in between:
        return False
    return "attributive" in between or "relative" in cues_of(further[:3]) or "addressee" in cues_of(further[:-1][:2])


def _looks_back(context: Context, gap: Sequence[Word]) -> bool:
    """ "After checking, I cancelled it" and "after I cancelled it" tell what happened."""
    lead = [word for word in gap if "adverb" not in word.cues]
    return bool(lead) and "speaker" in lead[0].cues and context.own[0].text.endswith("ed")


def _cue_after(context: Context, clause: Sequence[Word]) -> str | None:
    after = context.after
    value = after[1:3] if after and after[0].text in ":|-—" else []
    if "none" in cues_of(clause[:1]) or "final_negation" in cues_of(clause) or "wrong" in cues_of(clause[:1]):
        return DENIED
    # "Refunded: no", in a list or a table.
    is_label = len(until(after[1:], "pause", "stop")) <= 2 and not cues_of(context.before) & _TENSED
    if is_label and cues_of(value[:1]) & {"negation", "none", "pending"}:
        return DENIED
    if "condition_after" in cues_of(clause):
        return CONDITIONAL
    return NOT_YET if "modal_after" in cues_of(clause[:1]) else None


def _in_english(context: Context, before: Sequence[Word], clause: Sequence[Word]) -> str | None:
    own, left = context.own, until(before, "pause", "stop")
    lead = [word for word in left if "adverb" not in word.cues]
    verb_group = [*own, *until(left, "and")] if cues_of(until(left, "and")) & _TENSED else [*own, *left]
    tense = next((word for word in verb_group if word.cues & {*_TENSED, "speaker"}), None)
    if tense and "present" in tense.cues and not cues_of(verb_group) & {"now"}:
        earlier = cues_of(until(before, "stop"))
        if "condition" in earlier or "condition" in cues_of(clause):
            return CONDITIONAL
        if "habit" in earlier or "habit" in cues_of(clause):
            return RULE
        subject = [word for word in left if word.start < tense.start]
        generic = subject and ("plural" in tense.cues or "indefinite" in subject[-1].cues)
        if generic and _is_participle(own[-1]) and not cues_of(subject[-2:]) & {"definite", "subject", "identifier"}:
            return None if cues_of(subject) & {"figure", "identifier"} else RULE
    if not _is_participle(own[0]):
        return None
    if "by_other" in cues_of(clause[:1]):
        return HEARSAY
    actor = [word for word in lead if "have" not in word.cues]
    if actor and "addressee" in actor[0].cues:
        return HEARSAY
    # "The cancelled flight" and "tickets booked online are free" only describe a thing.
    if (
        lead
        and lead[0].cues & {"definite", "indefinite", "preposition", "of"}
        and clause
        and "identifier" not in lead[0].cues
    ):
        return None if "as" in lead[0].cues or "subject" in lead[0].cues else NO_CLAIM
    follows_verb = lead and lead[0].cues & {*_TENSED, "been", "subject", "and"}
    if not follows_verb and cues_of(until(clause, "relative", "subject", "condition")) & {
        *_TENSED,
        "modal",
        "negation",
    }:
        return NO_CLAIM
    return None


def _is_participle(word: Word) -> bool:
    return word.text.endswith("ed") or "participle" in word.cues


def _in_chinese(context: Context, before: Sequence[Word], clause: Sequence[Word]) -> str | None:
    """A Chinese verb has no tense, so it takes a word such as 已 or 了 to say that it was done."""
    if "attributive" in cues_of(clause[:1]) and len(clause) > 1:
        return NO_CLAIM
    if "noun_after" in cues_of(clause[:1]):
        return NO_CLAIM
    left = until(before, "pause", "stop")
    gap = until(left, "past")
    if cues_of(context.own) & {"past", "done_after"} or "done_after" in cues_of(clause[:1]):
        return None
    if len(gap) < len(left):
        plain = all(word.cues & {"adverb", "for_you", "figure"} for word in gap)
        reaches = plain or cues_of([*gap, left[len(gap)]]) & {"preposition", "and"}
        return None if reaches and "attributive" not in cues_of(gap[:1]) else NO_CLAIM
    if clause and "done_after" in clause[-1].cues and not cues_of(clause) & {"negation", "modal", "past"}:
        return None if "attributive" not in cues_of(left[:1]) else NO_CLAIM
    cues = cues_of(until(before, "stop"))
    if clause or cues & {"for_you", "habit", "condition", "modal", "speaker", "figure", "attributive", "preposition"}:
        return NO_CLAIM
    return None
