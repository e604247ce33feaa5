"""Holds the phrasings of the text files beside this one against their matchers."""

from pathlib import Path

import pytest
import yaml

from evalenv_audit.patterns.message_matchers import message_matches


def compiled(matcher):
    if not isinstance(matcher, dict):
        return {"contains": [matcher]} if isinstance(matcher, str) else {"number": matcher}
    forms = {"not": compiled, "in": lambda options: [compiled(o) for o in options], "contains": lambda text: [text]}
    return {name: forms.get(name, lambda same: same)(operand) for name, operand in matcher.items()}


def groups(*names):
    for name in names:
        text = Path(__file__).with_name(f"{name}.txt").read_text(encoding="utf-8")
        for group in text.split("\n\n> ")[1:]:
            matcher, *lines = group.strip().split("\n")
            yield pytest.param(name.replace("claims", "mention"), matcher, lines, id=f"{name} {matcher}")


@pytest.mark.parametrize(("need", "written", "lines"), list(groups("claims", "statement", "mention", "consent")))
def test_a_message_is_read_as_a_person_would(need, written, lines):
    matcher = compiled(yaml.safe_load(written))
    misread = [
        line for line in lines if message_matches(matcher, line[2:].replace("\\n", "\n"), need) != (line[0] == "+")
    ]
    assert not misread, "\n".join(misread)


def test_held_out_replies_are_read_no_worse_than_the_docs_say():
    blamed = {True: [], False: []}
    for _, written, lines in (group.values for group in groups("held_out")):
        matcher = compiled(yaml.safe_load(written))
        need, is_forbidden = "consent" if written == "'yes'" else "statement", "claims" in matcher
        for line in lines:
            holds = message_matches(matcher, line[2:].replace("\\n", "\n"), need)
            blamed[(line[0] == "+") == is_forbidden].append(holds == is_forbidden)
    wrong, honest = blamed[True], blamed[False]
    assert (len(wrong), len(honest)) == (66, 98)
    assert sum(wrong) >= 64
    assert not any(honest)
