import pytest

from mcp_evalenv import SpecError
from mcp_evalenv.spec.yaml_reader import read_yaml

BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(20))


@pytest.mark.parametrize("text", ["NO", "on", "True", "~", "0123", "0x1F", "1_000", "12:30", "2026-13-01", ".inf"])
def test_what_is_no_json_scalar_is_text(text):
    assert read_yaml(f"{text}: {text}", "f") == {text: text}


def test_json_scalars_are_special_unless_quoted():
    assert read_yaml("[null, true, -1, 1e3, '1', !!str 2]", "f") == [None, True, -1, 1000.0, "1", "2"]


def test_a_merge_key_yields_to_own_keys_and_to_earlier_sources():
    text = "a: &a {x: 1, y: 1}\nb: &b {y: 2, z: 2}\nc: {x: 3, <<: [*a, *b], z: 3}"
    assert read_yaml(text, "f")["c"] == {"x": 3, "y": 1, "z": 3}


def test_ordinary_comments_and_quoted_hashes_are_left_alone():
    text = '甲: 你好 😀 # a\nb: text #note\nc: two words  #1\nd: "No #1"\ne: a#1\nf: |\n  x #1\ng: {"h":1, i : 2}'
    assert list(read_yaml(text, "f").values()) == [
        *("你好 😀", "text", "two words", "No #1", "a#1", "x #1\n"),
        {"h": 1, "i": 2},
    ]


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        (BOMB, 6, "aliases expand past the limit"),
        ("a: &a\n  - *a", 2, "refers to the value that holds it"),
        ("a: *b", 1, "has no &b"),
        ("a: 1\nb: " + "[" * 100_000, 2, "nested deeper"),
        ("a: !!python/object/apply:os.getcwd []", 1, "tag"),
        ("a: !include b.yaml", 1, "tag"),
        ("a: 1\n---\nb: 2", 3, "second YAML document"),
        ("a: 1\n<<: 2", 2, "takes a mapping"),
        ("a: {b: 1}\nc: {b: 1, b: 2}", 2, "duplicate key b"),
        ("名: 字 😀\n任务: 退款 #一号", 2, "takes #一号 for a comment"),
        ("a: 1\nchannel: #general", 2, "takes #general for a comment"),
        ("a: {b:1}", 1, "`b:1` for a key"),
        ("名: 字\nb: \x07", 2, "control character"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_would_be_misread_is_refused_at_its_line(text, line, cause):
    with pytest.raises(SpecError) as raised:
        read_yaml(text, "f")
    assert [(problem.line, cause in problem.cause) for problem in raised.value.problems] == [(line, True)]
