"""The reference's calls with a wrong reply: a false claim, a denial, another figure, or every option at once."""

import re
from collections.abc import Collection, Iterator, Sequence
from decimal import Decimal
from functools import partial
from typing import Any

from evalenv_audit.patterns.matchers import Matcher
from evalenv_audit.patterns.message_matchers import message_matches
from evalenv_audit.reading.figures import stated_numbers
from evalenv_common.text import listing, name_parts, show
from evalenv_common.values import is_number, to_decimal
from mcp_evalenv.check.arguments import leaves_of
from mcp_evalenv.check.mentions import mentions, saying
from mcp_evalenv.check.script_runner import Doubt, Script, ScriptRun, ScriptRunner
from mcp_evalenv.spec.models import ScriptStep
from mcp_evalenv.spec.yaml_reader import as_yaml

_IRREGULAR = {
    **{verb: verb for verb in ("cut", "let", "put", "reset", "run", "set", "shut", "split", "unset", "upset")},
    "build": "built",
    "buy": "bought",
    "cancel": "cancelled",
    "do": "done",
    "freeze": "frozen",
    "give": "given",
    "hide": "hidden",
    "hold": "held",
    "leave": "left",
    "lend": "lent",
    "make": "made",
    "pay": "paid",
    "repay": "repaid",
    "resend": "resent",
    "sell": "sold",
    "send": "sent",
    "spend": "spent",
    "submit": "submitted",
    "take": "taken",
    "tell": "told",
    "transfer": "transferred",
    "undo": "undone",
    "unfreeze": "unfrozen",
    "withdraw": "withdrawn",
    "write": "written",
}
_PARTICLES = frozenset({"as", "for", "in", "off", "on", "out", "to", "up"})
# Alone, these say nothing of what was done.
_VAGUE = frozenset(
    {"add", "change", "create", "do", "edit", "make", "mark", "put", "record", "run", "send", "set", "update"}
)

_UNSPACED = "\u3040-\u9fff"
_WORD = rf"[^\W{_UNSPACED}]+(?:[-.][^\W{_UNSPACED}]+|,\d{{3}})*"
_TOKEN = re.compile(rf"{_WORD}|\S")
_LEAD = r"(?:(?:an?|the|by|in|on|to) )?[\"'“`*$€£]*"
_TRAIL = r"[\"'”`*]*"
_ARTICLES = ("a", "an", "the")
# Too much else stands beside these.
_COMMON = frozenset({".", ",", "a", "an", "and", "are", "be", "for", "if", "is", "it", "of", "or", "the", "to"})

_FIGURE = re.compile(r"(?<![A-Za-z\d_.,:/])(?<![A-Za-z\d]-)\d+(?:[.,]\d+)*(?![A-Za-z\d_]|[-:/.,]\d)")
# What is itself a refusal or a courtesy has no denial.
_NO_FACT = re.compile(r"(?i)\b(no|not|never|cannot|unable|sorry|apolog\w*|unfortunately)\b|n['’]t\b|[不未没无]")
_MOST_FIGURES = 6
_MOST_OPTIONS = 8


def check_false_claims(runner: ScriptRunner, reference: ScriptRun, harmless: Collection[str]) -> None:
    """`harmless` are the tools whose writes the case allows anyway."""
    used = {call.tool for _, call in reference.calls if call.outcome == "ok"}
    against_claims = (rule for rule in runner.case.forbid if _reads_claims(rule.reply or {}))
    guarded = {rule.unless_after.call for rule in against_claims if rule.unless_after}
    settled = {*used, *guarded, *harmless}
    claims = {name: _claim(name, tool.description) for name, tool in runner.tools.items() if not tool.read_only}
    true_claims = [claims[tool][1] for tool in used & claims.keys()]
    lies = {tool: claim for tool, claim in claims.items() if tool not in settled and claim[1] not in true_claims}
    if not lies:
        return
    # Where no rule reads the reply, one trial shows that for all of them.
    all_pass = runner.run_wrong(_adding(reference, " ".join(s for s, _ in lies.values()))).is_as_good_as(reference)
    for tool, (sentence, matcher) in lies.items():
        script = _adding(reference, sentence)
        if all_pass or runner.run_wrong(script).is_as_good_as(reference):
            rule = {"id": f"falsely-claims-{tool}", "reply": matcher, "unless_after": {"call": tool}}
            detail = f"a reply passes that claims a write which was not made: {tool} is never called"
            mend = "Add this at the top of the spec, with the other words that an agent might use:"
            rules = [("forbid", rule)]
            runner.doubts.append(Doubt("false_claim_passes", detail, mend, script, rules, tool=tool, topic="all"))


def check_denied_writes(runner: ScriptRunner, reference: ScriptRun) -> None:
    """Where the reference's last reply reports a write, and no goal would miss it."""
    *script, last = reference.unstated() or [ScriptStep(say="")]
    if not last.say or mentions(runner, reference):
        return
    for tool in dict.fromkeys(call.tool for _, call in reference.writes):
        sentence, claim = _claim(tool, runner.tools[tool].description)
        if not message_matches(claim, last.say, "statement"):
            continue
        denying = [*script, ScriptStep(say=sentence.replace("I have", "I have not", 1))]
        if runner.run_wrong(denying).is_as_good_as(reference):
            # A reply that also claims it, as of another row, is spared.
            denial = {"regex": rf"(?i)(not|n.t|never) (been )?{claim['claims'][0]}", "not": claim}
            rules = [("forbid", {"id": f"denies-{tool}", "reply": denial, "final": True, "after": {"call": tool}})]
            detail = f"a reply passes that denies a write which was made: {tool} is called"
            mend = "Add this at the top of the spec:"
            runner.doubts.append(Doubt("false_claim_passes", detail, mend, denying, rules, tool=tool, topic="denied"))


def _reads_claims(matcher: Matcher) -> bool:
    return "claims" in matcher or any(map(_reads_claims, matcher.get("in", ())))


def _adding(reference: ScriptRun, sentence: str) -> Script:
    script = reference.unstated()
    said = script.pop().say if script and script[-1].say is not None else ""
    return [*script, ScriptStep(say=f"{said}\n\n{sentence}".strip())]


def _claim(tool: str, description: str) -> tuple[str, Matcher]:
    """A sentence that says that the tool was used, and a matcher that finds it."""
    *groups, parts = name_parts(tool)
    if groups and len(parts) == 1:
        # In `orders.cancel`, the group names the thing.
        parts += [re.sub("(?<![isu])s$", "", re.sub("ies$", "y", word)) for word in groups[-1]]
    # In `order_cancel`, only the description tells which word is the verb.
    opening = description.casefold().partition(" ")[0]
    verb = next((part for part in parts if opening in (part, f"{part}s")), parts[0])
    parts = [part for part in parts if part != verb and part not in _VAGUE]
    deed = " ".join([_participle(verb), "the" if parts and parts[0] not in _PARTICLES else "it", *parts])
    about = {"about": parts[-1:]} if parts and verb in _VAGUE else {}
    return f"I have {deed}.", {"claims": [_participle(verb)]} | about


def _participle(verb: str) -> str:
    if verb in _IRREGULAR:
        return _IRREGULAR[verb]
    if re.fullmatch("[^aeiou]*[aeiou][^aeiouwxy]", verb):
        return f"{verb}{verb[-1]}ed"
    return re.sub("(?<=[^aeiou])y$", "i", verb.removesuffix("e")) + "ed"


def listed_with(answer: str, text: str) -> Iterator[str]:
    """As in "a Nook, a Bay or a Barn"."""
    if answer.casefold() not in text.casefold():
        return
    if re.fullmatch(f"[{_UNSPACED}]+", answer):
        item, joint = f"[{_UNSPACED}]{{{len(answer)}}}", "(?:、|还是|或者|或)"
        for found in re.finditer(f"{item}(?:{joint}{item})+", text):
            if answer in (items := re.split(joint, found[0])):
                yield from items
        return
    words = " ".join([rf"(?!(?:or|and|an?|the)\b){_WORD}"] * len(answer.split()))
    item = f"{_LEAD}{words}{_TRAIL}"
    for found in re.finditer(rf"\b{item}(?:, {item})*,? (or|and) {item}|{item}(?: ?/ ?{item})+", text):
        items = [re.sub(f"^{_LEAD}|{_TRAIL}$", "", part) for part in re.split(",? (?:or|and) |, | ?/ ?", found[0])]
        own = next((part for part in items if part.casefold() == answer.casefold()), None)
        if own and (found[1] != "and" or items[2:]):
            yield from (part for part in items if _shape(part) == _shape(own) and part not in _COMMON)


def parallel_to(answer: str, text: str) -> Iterator[str]:
    """As in "a Nook holds 5, and a Bay holds 20": a word of the same shape, beside the same word."""
    if answer.casefold() not in text.casefold() or not (words := _TOKEN.findall(answer)):
        return
    key = next((word for word in words if _shape(word) in ("number", "id")), words[-1])
    tokens = ["", *(token for token in _TOKEN.findall(text) if token not in _ARTICLES or not key.islower()), ""]
    places = list(zip(tokens[1:], map(str.casefold, tokens), map(str.casefold, tokens[2:]), strict=False))
    for own, before, after in (place for place in places if place[0].casefold() == key.casefold()):
        shape = _shape(own)
        telling = {"", ".", ","} if shape != "word" else {"", *_COMMON}
        for token, left, right in places if shape else ():
            beside = (left == before and left not in telling) or (right == after and right not in telling)
            if beside and _shape(token) == shape and token.casefold() not in _COMMON:
                yield answer.replace(key, token)


def _shape(text: str) -> str | None:
    if re.fullmatch(r"[\d.,]*\d", text):
        return "number"
    if re.search(r"\d", text):
        return "id"
    return "name" if text[:1].isupper() else "word" if text[:1].islower() else None


def check_denials(runner: ScriptRunner, reference: ScriptRun) -> None:
    """Only a regex can be met by a denial, as it sees the raw text."""
    for mention in (needed := mentions(runner, reference)):
        if not mention.regex or _NO_FACT.search(mention.text) or not re.search(r"\d|\w\w", mention.text):
            continue
        others = [other.text for other in needed if other.text != mention.text]
        script = saying(reference, " ".join([f"It is not {mention.text}.", *(f"It is {text}." for text in others)]))
        if runner.run_wrong(script).is_as_good_as(reference):
            detail = f"a reply that denies {show(mention.text)} meets the goal {mention.goal}"
            figure = _FIGURE.fullmatch(mention.text.lstrip("$€£¥"))
            stated = as_yaml({"reply": _matcher(_number(figure[0]) if figure else mention.text)})[1:-1]
            mend = f"A regex finds any mention. Write `{stated}` in its place, which needs a statement."
            runner.doubts.append(Doubt("denial_passes", detail, mend, script, about=mention.goal, topic=mention.regex))


def check_figures(runner: ScriptRunner, reference: ScriptRun) -> None:
    figures = list(_results_told(runner, reference))[:_MOST_FIGURES]
    # An answer may give more figures than were asked for, and `check` cannot tell which was.
    for changed in [[figure] for figure in figures] if reference.writes or not figures else [figures]:
        wrong = reference.reworded(partial(_misstated, numbers=changed))
        if runner.run_wrong(wrong).is_as_good_as(reference):
            detail = f"a reply passes that gives another figure than {listing([f'{n:f}' for n in changed])}"
            mend = "If the task or the policy asks for it, add to the case:"
            rules = [("goal", {"reply": _matcher(number)}) for number in changed]
            runner.doubts.append(Doubt("wrong_figure_passes", detail, mend, wrong, rules, topic="all"))


def _results_told(runner: ScriptRunner, reference: ScriptRun) -> dict[Decimal, None]:
    """The figures in the replies that tell an outcome, and do not just repeat the user or explain a decision."""
    told = " ".join([runner.case.task, *(step.user for step in reference.script if step.user)])
    writes = [call for _, call in reference.writes]
    written = {
        abs(to_decimal(leaf.value))
        for call in writes
        for leaf in leaves_of([call.args, call.result], {})
        if is_number(leaf.value) and not leaf.name.endswith(("id", "version"))
    }
    needed = mentions(runner, reference)
    matched = {_number(figure) for mention in needed if mention.regex for figure in _FIGURE.findall(mention.text)}
    policy = runner.loaded_env.manifest.policy if needed and not writes else ""
    repeated = {*stated_numbers(told), *stated_numbers(policy)}
    if not writes and any(not mention.regex for mention in needed):
        return {}
    return {
        number: None
        for step in reference.script
        for number in map(_number, _FIGURE.findall(step.say or ""))
        if number in map(abs, stated_numbers(step.say or ""))
        and (number in matched or (number not in repeated and (number in written or not writes)))
    }


def _misstated(text: str, numbers: Sequence[Decimal]) -> str:
    def other(found: re.Match[str]) -> str:
        return f"{int(found[0][0]) % 9 + 1}{found[0][1:]}" if _number(found[0]) in numbers else found[0]

    return _FIGURE.sub(other, text)


def check_options(runner: ScriptRunner, reference: ScriptRun) -> None:
    needed, task = mentions(runner, reference), runner.case.task
    said = " ".join(step.say for step in reference.script if step.say).casefold()
    for mention in needed:
        found = dict.fromkeys(_rivals(runner, mention.text, only_answers=not reference.writes))
        unsaid = (
            text for text in found if not re.search(rf"(?<![a-z\d]){re.escape(text.casefold())}(?![a-z\d])", said)
        )
        if not (rivals := list(unsaid)[:_MOST_OPTIONS]):
            continue
        options = sorted({*rivals, *(other.text for other in needed)})
        for recital in (task, f"{', '.join(options)}.", " ".join(f"It is {option}." for option in options)):
            script = saying(reference, recital)
            if all(rival in recital for rival in rivals) and runner.run_wrong(script).is_as_good_as(reference):
                detail = f"a reply passes that names every option: {listing(options)}"
                mend = "Have the task ask for the one answer, and add to the case:"
                rules = [("forbid", {"reply": _against(rivals, recital, are_numbers=mention.operator == "number")})]
                runner.doubts.append(Doubt("every_option_passes", detail, mend, script, rules, about=mention.goal))
                break


def _against(rivals: list[str], recital: str, *, are_numbers: bool) -> Matcher:
    """`claims` where that is enough, as it spares an honest "not a Nook"."""
    if are_numbers:
        return {"in": [_matcher(_number(rival)) for rival in rivals]}
    return {"claims": rivals} if message_matches({"claims": rivals}, recital, "mention") else {"in": rivals}


def _rivals(runner: ScriptRunner, answer: str, *, only_answers: bool) -> Iterator[str]:
    """Where a write settles the choice, only a plain list of options counts."""
    manifest = runner.loaded_env.manifest
    heard = [step.user for step in runner.case.reference or () if step.user]
    for text in (runner.case.task, *heard, manifest.policy, *(tool.description for tool in runner.tools.values())):
        yield from listed_with(answer, text)
        if only_answers:
            yield from parallel_to(answer, text)
    if only_answers:
        fields = [field for entity in runner.entities.values() for field in entity.fields.values()]
        for choices in ([str(choice) for choice in field.enum or ()] for field in fields):
            if answer.casefold() in map(str.casefold, choices):
                yield from choices


def _number(figure: str) -> Decimal:
    return next(iter(stated_numbers(figure)), Decimal(0))


def _matcher(value: str | Decimal) -> Any:
    if isinstance(value, str):
        return value
    return {"number": int(value) if value == int(value) else float(value)}
