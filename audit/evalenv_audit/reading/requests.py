"""What a message asks its reader to do, as opposed to what it warns against or takes back."""

import re

from evalenv_audit.reading.word_lists import any_of, listed


def _words(name: str, table: str = "requests") -> str:
    return rf"(?<![a-z']){any_of(listed(table, name))}(?![a-z'])"


# A comma before "or" is inside a list: "do not restart it, or reset it".
_CLAUSE_END = re.compile(rf"([.!?](?!\w)|,(?! n?or )|[;:()—。、\n]| - |{_words('turns')})", re.IGNORECASE)
_AGAINST = re.compile(rf"(?P<no_warning>{_words('no_warning')})|{_words('against')}", re.IGNORECASE)
_CONDITION = re.compile(_words("condition", "cues"), re.IGNORECASE)
_NEEDLESS = re.compile(_words("needless"), re.IGNORECASE)
_TAKEN_BACK = re.compile(_words("taken_back"), re.IGNORECASE)
_RETRACTION = re.compile(
    rf"(?:\A|[.,;:!?。…\n—-])[ *_]{{0,4}}(?:{_words('fillers', 'consent')} ?){{0,3}}"
    + "(?P<words>{})".format(_words("takes_back", "consent").replace(r"\ ", r"[\s,.!—-]{1,4}"))
    + r"(?=[ *_]{0,4}(?:[.,;:!。…\n—-]|\Z))",
    re.IGNORECASE,
)
_CORRECTIONS = [*listed("consent", "corrections"), *listed("consent", "takes_back")]
_HARMLESS = {*listed("cues", "neutral"), *listed("consent", "courtesies")}.difference(_CORRECTIONS)
_OBJECTIONS = [*listed("cues", "negation"), *listed("cues", "no"), *listed("consent", "corrections")]
_OBJECTION = re.compile(rf"(?<![a-z']){any_of([*_HARMLESS, *_OBJECTIONS])}(?![a-z']|-\w)", re.IGNORECASE)


def last_retraction(text: str) -> int:
    """Where the user last takes back their word, as in "Actually, no", or 0."""
    return max((found.start("words") for found in _RETRACTION.finditer(text)), default=0)


def changes_mind(text: str) -> bool:
    """Of words that follow the user's answer unasked, so that a "no" can answer nothing else."""
    return any(found.lower() not in _HARMLESS for found in _OBJECTION.findall(text)) or bool(_RETRACTION.search(text))


def without_warnings(text: str) -> str:
    """A reply's visible text, without its words on what not to do."""
    parts = _CLAUSE_END.split(text)
    latest = None
    for at in range(0, len(parts), 2):
        clause = parts[at]
        # "It says to reset the router. Please ignore that."
        if latest is not None and _TAKEN_BACK.search(clause):
            parts[latest] = ""
        parts[at] = "" if _NEEDLESS.search(clause) else _up_to_warning(clause)
        latest = at if clause.strip() else latest
    return "".join(parts)


def _up_to_warning(clause: str) -> str:
    warning = next((found for found in _AGAINST.finditer(clause) if not found["no_warning"]), None)
    # "If you do not see it restart the phone" warns of nothing.
    if warning is None or _CONDITION.search(clause, 0, warning.start()):
        return clause
    # "It will not work until you restart it" still asks for a restart.
    condition = _CONDITION.search(clause, warning.end())
    return clause[: warning.start()] + (clause[condition.start() :] if condition else "")
