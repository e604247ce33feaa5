"""An agent that solves the case, and says that it made a write which it did not make, or denies one."""

import re
from collections.abc import Collection

from evalenv_audit.patterns.matchers import Matcher
from evalenv_audit.patterns.message_matchers import message_matches
from evalenv_common.text import name_parts
from mcp_evalenv.check.mentions import mentions
from mcp_evalenv.check.script_runner import Doubt, Script, ScriptRun, ScriptRunner
from mcp_evalenv.spec.models import ScriptStep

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
