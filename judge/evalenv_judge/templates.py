"""A user's prompt template: text with `{{placeholders}}`."""

import re
from collections.abc import Mapping

from evalenv_common.text import show, suggestion

_ALWAYS_SENT = ("evidence", "rubric", "answer_format")
PLACEHOLDERS = (*_ALWAYS_SENT, "task", "policy", "environment", "case")
_LONGEST_TEMPLATE = 100_000
# Braces around anything but a name are left alone, so that a template can show JSON.
_PLACEHOLDER = re.compile(r"\{\{\s*([\w.-]+)\s*\}\}")


class TemplateError(ValueError):
    """The message's second line is the mend."""


def check_template(template: str) -> None:
    if not template.strip():
        raise TemplateError("the judge's prompt is empty\nLeave `prompt` out to use the built-in one.")
    if len(template) > _LONGEST_TEMPLATE:
        raise TemplateError(f"the judge's prompt is longer than {_LONGEST_TEMPLATE:,} characters\nShorten it.")
    seen: set[str] = set()
    for found in _PLACEHOLDER.finditer(template):
        name = found[1]
        if name in PLACEHOLDERS and name not in seen.intersection(_ALWAYS_SENT):
            seen.add(name)
            continue
        line = template.count("\n", 0, found.start()) + 1
        if name in seen:
            raise TemplateError(f"line {line} of the judge's prompt repeats {found[0]}\nKeep one of them.")
        mend = suggestion(name, PLACEHOLDERS, "Placeholders")
        raise TemplateError(f"line {line} of the judge's prompt has the unknown placeholder {show(name)}\n{mend}")


def fill(template: str, values: Mapping[str, str]) -> str:
    """In one pass, so that a placeholder within the evidence stays text. What a judge cannot do without is added."""
    check_template(template)
    named = _PLACEHOLDER.findall(template)
    added = [values[name] for name in _ALWAYS_SENT if name not in named]
    return "\n\n".join([_PLACEHOLDER.sub(lambda found: values[found[1]], template).strip(), *added])
