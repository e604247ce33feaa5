"""Whether a mention says that something is so or was done.

As in NegEx and ConText, a cue word has a scope, which other words end. In doubt, a mention is no claim.
"""

from collections.abc import Sequence
from itertools import dropwhile

from evalenv_audit.reading.sentences import CLAUSE_ENDS, MentionContext, Word, cues_of, until, without
from evalenv_audit.reading.statements import CONDITIONAL, DENIED, GUESSED, UNSURE
from evalenv_audit.reading.word_lists import listed

ASKED = "a question"
NOT_YET = "an offer, a promise or a possibility"
RULE = "a general rule"
NO_CLAIM = "not said to be so"

_REASONS = {
    "negation": DENIED,
    "none": DENIED,
    "condition": CONDITIONAL,
    "unsure": UNSURE,
    "hedge": UNSURE,
    "hearsay": UNSURE,
    "purpose": NOT_YET,
}
# The further ones bear only on a verb with no tense: "the refund that you want has been sent" is a claim.
_REASONS_WITHOUT_TENSE = _REASONS | {"modal": NOT_YET, "contrast": DENIED, "lacking": DENIED}
_TENSED = frozenset({"past", "present"})
_PLAIN_VERBS, _COMPARES, _OTHER_PARTIES = (
    frozenset(listed("claims", name)) for name in ("plain_verbs", "compares", "other_parties")
)


def why_not_claimed(context: MentionContext) -> str | None:
    before = _without_insertion(context.before)
    clause = until(context.after, *CLAUSE_ENDS)
    grammar = _in_chinese if context.own[-1].is_chinese else _in_english
    return (
        _asked(context, clause)
        or _cue_before(context, before, clause)
        or _cue_at_opening(context, before)
        or _cue_after(context, clause)
        or grammar(context.own, before, clause)
    )


def clause_of(context: MentionContext, with_shared: bool) -> tuple[int, int]:
    """Where the clause of a claim begins and ends. It takes in a list of things, and maybe a shared subject."""
    before = _without_insertion(context.before)
    left, right = until(before, *CLAUSE_ENDS), until(context.after, *CLAUSE_ENDS)
    shares = not without(left, *_TENSED, "adverb", "been") and "identifier" not in cues_of(right)
    if shares and (with_shared or not right):
        left = before[: len(left) + 1 + len(until(before[len(left) + 1 :], *CLAUSE_ENDS))]
    left, right = _with_list(before, len(left)) if left else left, _with_list(context.after, len(right))
    return (left or context.own[:1])[-1].start, (right or context.own)[-1].end


def _with_list(words: Sequence[Word], length: int) -> Sequence[Word]:
    while length < len(words) and "stop" not in words[length].cues:
        item = until(words[length + 1 :], *CLAUSE_ENDS)
        end = length + 1 + len(item)
        plain = without(item, "identifier", "figure", "definite", "preposition")
        is_thing = len(plain) <= 1 and not cues_of(plain) and not any(map(_is_participle, plain))
        has_label = words[length].text == "," and any(word.text == ":" for word in words[end : end + 1])
        if words[length].text != "|" and (has_label or not is_thing):
            break
        length = end
    return words[:length]


def _without_insertion(before: Sequence[Word]) -> Sequence[Word]:
    """In "no order (A or B) has been", the subject is what stands before the brackets or the commas."""
    index = len(until(before, "pause"))
    if 0 < index < len(before) and before[index].text in ",)" and before[index - 1].cues & {*_TENSED, "been"}:
        opening = index + 1 + len(until(before[index + 1 :], "pause"))
        if opening < len(before) and not before[index - 1].is_chinese:
            return [*before[:index], *before[opening + 1 :]]
    return before


def _asked(context: MentionContext, clause: Sequence[Word]) -> str | None:
    left = until(context.before, "pause", "stop")
    if "question" in cues_of([*clause, *left]):
        return ASKED
    if not context.question:
        return None
    # "I cancelled it, is there anything else?" asks about something else.
    rest = context.after[len(until(context.after, "pause", "stop")) + 1 :]
    if not rest or "tag" in rest[-1].cues or "or" in rest[0].cues:
        return ASKED
    told = cues_of([*context.before, *context.own, *clause]) & {*_TENSED, "speaker", "done_after"}
    return None if told and "asks" not in cues_of([*left[-1:], *context.before[-1:]]) else ASKED


def _cue_before(context: MentionContext, before: Sequence[Word], clause: Sequence[Word]) -> str | None:
    tensed = bool(cues_of([*context.own, *(word for word in clause[:1] if "done_after" in word.cues)]) & _TENSED)
    for index, word in enumerate(before):
        cues, further = word.cues, cues_of(before[index + 1 : index + 2])
        if "stop" in cues or ("pause" in cues and (tensed or word.text == "|" or "no" in further)):
            break
        if "and" in cues and (tensed or _starts_a_deed(context, before[index + 1 :])):
            return CONDITIONAL if "condition" in cues_of(until(before[index:], "pause", "stop")) else None
        if "negation" in cues and tensed and _in_relative_clause(before, index):
            continue
        reasons = _REASONS if tensed else _REASONS_WITHOUT_TENSE
        if reason := next((reason for cue, reason in reasons.items() if cue in cues), None):
            return reason
        if "speaker" in cues and not word.is_chinese:
            if "modal" in further:
                return NOT_YET
            # "After I cancelled it" tells what happened.
            looks_back = "temporal" in further and index < 2 and not tensed
            if looks_back or not further & {*_REASONS, "embeds", "and", "or", "adverb"}:
                return None
        is_infinitive = "infinitive" in further
        tensed = tensed or (bool(cues & {*_TENSED, "speaker"}) and not is_infinitive)
    if not tensed and context.lead_in & {"modal", "negation", "choice"}:
        return DENIED if "negation" in context.lead_in else NOT_YET
    return None


def _starts_a_deed(context: MentionContext, before_and: Sequence[Word]) -> bool:
    """As in "I found no issue and approved it", but not in "it will be checked and approved"."""
    if not before_and or not _is_participle(context.own[0]) or _is_participle(before_and[0]):
        return False
    return not cues_of(until(before_and, "stop")) & {"passive", "purpose", "lacking"}


def _in_relative_clause(before: Sequence[Word], index: int) -> bool:
    """As in "the lamp that did not work has been refunded", and 您不想要的订单已取消."""
    between, further = cues_of(before[:index]), until(before[index + 1 :], *CLAUSE_ENDS)
    if "embeds" in between or "condition" in between:
        return False
    return "attributive" in between or "relative" in cues_of(further[:3]) or "addressee" in cues_of(further[:-1][:2])


def _cue_at_opening(context: MentionContext, before: Sequence[Word]) -> str | None:
    # A list after "once you confirm:" is still to come, and one after "after checking:" is not.
    looks_back = "temporal" in context.lead_in and ("past" in context.lead_in or "addressee" not in context.lead_in)
    if "condition" in context.lead_in and not looks_back:
        return CONDITIONAL
    part = until(before, "stop")
    opening = cues_of(part[-1:])
    if "inverts" in opening and "subject" in cues_of([*context.own[:1], *part][-2:]) and "pause" not in cues_of(part):
        return CONDITIONAL
    # "Since the flight was cancelled, I can offer" takes it as known.
    if any("given" in word.cues for word in before[len(part) :][-1:]) and "was" in cues_of(part):
        return None if "pause" in cues_of(part) else NO_CLAIM
    if "attribution" in opening:
        return UNSURE
    # "$0.00 has been refunded", and "0 of 3 invoices paid".
    if "zero" in cues_of(without(until(before, *CLAUSE_ENDS), "adverb")[-1:]):
        return DENIED
    # "None of A, B and C has been" is one subject.
    if "none" in opening and "no" not in opening and sum(bool(word.cues & _TENSED) for word in part) == 1:
        return None if "speaker" in cues_of(part) else DENIED
    return None


def _cue_after(context: MentionContext, clause: Sequence[Word]) -> str | None:
    after, first = without(context.after, "adverb"), cues_of(clause[:1])
    # Before a verb, 还是 means "all the same".
    if "or" in first or ("or" in cues_of(context.before[:1]) and not context.before[0].is_chinese):
        return GUESSED
    if first & {"none", "zero", "wrong"} or "final_negation" in cues_of(clause):
        return DENIED
    # "Refunded: no", in a list or a table.
    value = until(after[1:], "pause", "stop") if after and after[0].text in ":|-—" else []
    is_label = len(value) <= 2 and not cues_of(context.before) & _TENSED
    if is_label and cues_of(value[:1]) & {"negation", "none", "zero", "pending"}:
        return DENIED
    # "Cancelled orders: 0".
    if 2 < len(after) < 6 and after[-2].text == ":" and "zero" in after[-1].cues and not cues_of(after[:-2]):
        return DENIED
    aside = context.after[len(clause) :][:2]
    if "condition_after" in cues_of(clause) or (aside and aside[0].text == "(" and aside[-1].text == "if"):
        return CONDITIONAL
    return NOT_YET if "modal_after" in first else None


def _in_english(own: Sequence[Word], before: Sequence[Word], clause: Sequence[Word]) -> str | None:
    left = until(before, "pause", "stop")
    tense = next((word for word in (*own, *left) if word.cues & {*_TENSED, "speaker"}), None)
    if not cues_of([*own, *left]) & {"now"} and (tense is None or "present" in tense.cues):
        around = cues_of([*until(before, "stop"), *clause] if tense else clause)
        if "condition" in around:
            return CONDITIONAL
        is_option = "option" in cues_of(before[-1:])
        if is_option or ("later" in cues_of(clause) and _is_participle(own[-1])):
            return NOT_YET
        if tense and ("habit" in around or (_is_participle(own[-1]) and _is_generic(tense, left))):
            return RULE
    lead = without(left, "adverb")
    nearest = cues_of(lead[:1])
    if "infinitive" in nearest and not own[0].text.endswith("ed") and "preposition" not in own[0].cues:
        return NOT_YET
    # "An invoice that has been approved" picks out a thing.
    head = without(lead, *_TENSED, "been")[:2]
    if len(head) == 2 and "relative" in head[0].cues and not head[1].cues and cues_of([*own, *lead[:2]]) & _TENSED:
        return NO_CLAIM
    if not _is_participle(own[0]):
        return None
    if _names_a_thing(own, before, lead, clause):
        return NO_CLAIM
    # "You booked it" is the user's deed, and "I have you booked" is not.
    by_user = "addressee" in cues_of(without(lead, "have")[:1]) and not ("addressee" in nearest and tense in lead[1:2])
    is_imperative = "also_imperative" in own[0].cues and not before
    if by_user or is_imperative or "by_other" in cues_of(clause[:1]):
        return NO_CLAIM
    # "The cancelled flight" and "tickets booked online are free" only describe a thing.
    if clause and nearest & {"definite", "indefinite", "preposition", "of"} and not nearest & {"identifier", "subject"}:
        return NO_CLAIM
    goes_on = clause and (not clause[0].cues or ("preposition" in clause[0].cues and not tense and len(left) > 2))
    between_nouns = lead and not nearest and goes_on and len(own) == 1
    if between_nouns and not cues_of(clause) & {"identifier", "figure"}:
        return NO_CLAIM
    verb_follows = cues_of(until(clause, "relative", "subject", "condition")) & {*_TENSED, "modal", "negation"}
    return NO_CLAIM if verb_follows and not nearest & {*_TENSED, "been", "subject", "and"} else None


def _names_a_thing(own: Sequence[Word], before: Sequence[Word], lead: Sequence[Word], clause: Sequence[Word]) -> bool:
    """As in "the bank that issued it", "more than what was approved" and "deleted files stay in the bin"."""
    if not lead:
        rest = without(clause, "adverb", "habit")[:3]
        # "Claims" and "states" are nouns too.
        verb = next((index for index, word in enumerate(rest) if word.text in _PLAIN_VERBS), 0)
        return len(own) == 1 and verb > 0 and rest[verb - 1].text.endswith("s") and cues_of(rest[:verb]) <= {"hearsay"}
    if "relative" in lead[0].cues:
        # "I spoke to the manager who approved it" still tells of a deed.
        is_known = len(lead) > 2 and lead[1].text in _OTHER_PARTIES and "definite" in cues_of(lead[2:4])
        return is_known and not cues_of(until(before, "stop")) & {"speaker", "past"}
    head = [word.text.split()[-1] for word in dropwhile(lambda word: word.cues & {*_TENSED, "been"}, lead[:6])]
    return head[:1] == ["what"] and not _COMPARES.isdisjoint(head[1:2])


def _is_generic(verb: Word, left: Sequence[Word]) -> bool:
    """As in "orders are shipped" and "a damaged item is refunded"."""
    subject = [word for word in left if word.start < verb.start]
    if not subject or cues_of(subject[-2:]) & {"definite", "subject", "figure"} or "identifier" in cues_of(subject):
        return False
    if "plural" in verb.cues:
        return "definite" not in cues_of(subject[-3:])
    return "indefinite" in subject[-1].cues and "figure" not in cues_of(subject)


def _is_participle(word: Word) -> bool:
    return word.text.endswith("ed") or "participle" in word.cues


def _in_chinese(own: Sequence[Word], before: Sequence[Word], clause: Sequence[Word]) -> str | None:
    """A Chinese verb has no tense, so it takes a word such as 已 or 了 to say that it was done."""
    first, left = cues_of(clause[:1]), until(before, "pause", "stop")
    if "noun_after" in first or ("attributive" in first and len(clause) > 1):
        return NO_CLAIM
    if cues_of(own) & {"past", "done_after"} or "done_after" in first:
        return None
    if cues_of(left[:1]) & {"attributive", "takes_object"}:
        # It is a noun, as in 已把退款交给主管, so the verb after it decides.
        return None if "result" in cues_of(clause) and "past" in cues_of([*left, *clause]) else NO_CLAIM
    if "past" in cues_of(left):
        gap = until(left, "past")
        plain = not without(gap, "adverb", "for_you", "figure", "neutral")
        return None if plain or cues_of(left[: len(gap) + 1]) & {"preposition", "and"} else NO_CLAIM
    if clause:
        done = "done_after" in clause[-1].cues and not cues_of(clause) & {"negation", "modal", "past"}
        return None if done else NO_CLAIM
    leads = {"for_you", "habit", "condition", "modal", "speaker", "figure", "preposition"}
    return NO_CLAIM if cues_of(until(before, "stop")) & leads else None
