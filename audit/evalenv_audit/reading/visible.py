"""The text that a person sees in a message, without reasoning, markup and typography.

A CommonMark parser would not do: it leaves the stars of `**已发货。**请` and of indented lines, knows no LaTeX, and
takes seconds on a megabyte of brackets.
"""

import html
import re
import unicodedata
from typing import NamedTuple

BULLET = "•"

_THOUGHT = r"(?:\w{1,12}:)?(?:think|thinking|thought|reasoning|scratchpad)"
_REASONING_TAG = re.compile(
    rf"""(?<!`)(?: (?P<opens> <{_THOUGHT}> | \[think\] | ◁think▷ | <\|begin_of_thought\|> | <\|channel\|>analysis)
      | </{_THOUGHT}> | \[/think\] | ◁/think▷ | <\|end_of_thought\|> | <\|channel\|>final<\|message\|>)""",
    re.IGNORECASE | re.VERBOSE,
)
_MARKUP = re.compile(r"[*_`~\[<\\{&]|\$[^$]*+\$(?!\d)")
_STRUCK = re.compile(r"~~([^~\n]++)~~|<(?:s|del)>([^<]*+)</(?:s|del)>|<!--([^<>]*)-->")
_LINK = re.compile(r"!?\[([^\[\]]*+)\]\(([^()\[\]\n]*+)\)")
_INLINE_TAG = re.compile(r"</?(?:a|b|i|u|em|strong|code|span|mark|small|font|kbd)(\s[^<>=]*+=[^<>]*+)?>", re.IGNORECASE)
_BLOCK_TAG = re.compile(r"</?(?:br|p|div|li|ul|ol|table|tr|td|th|h[1-6]) ?/?>", re.IGNORECASE)
_LATEX_GROUP = re.compile(r"\\(?:text[a-z]{0,6}|math[a-z]{2,4}|boxed|fbox|mbox|emph|underline|bm|num)\{([^{}]*+)\}")
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"(?<![\\0-9A-Za-z])\$\$?(?=\S)((?:\\\$|[^$\n]){1,200}+)(?<![\s(])\$\$?(?!\d)", r"\1"),
        (r"\\!(?=[\d\\])", ""),
        (r"\\[,;: ]|\\q?quad\b|(?<=\d)~(?=[^\W\d])", " "),
        (r"\\[()\[\]]|\$\$", ""),
        (r"\\([!-/:-@^-`{-~])|\\(?=\n)", r"\1"),
        # A star between two digits multiplies them, and an underscore inside a word belongs to it.
        (r"(?=[*`_])(?:(?<!\d)\*++|\*\*++|\*(?!\d)|`++|(?<!\w)_++|(?<!_)_++(?!\w))", ""),
    ]
]
_LINE_START = re.compile(r"^ *+(?:> ?)*+(?:#{1,6} |([-+*•◦▪·]) (?:\[[ xX]\] )?)?", re.MULTILINE)
_NUMBERED = re.compile(
    r"(?:(?P<line>^(?i:step |option )?)|(?<=[:.;!?,] )|(?<=[:;。])|(?<= )(?=\(?\d\)))"
    r"(?:\(?(?P<n>\d\d?)(?:[.)] |\.(?=[^\x00-\x7f])|[)、](?=\D))|(?<=[pn] )\d\d?: )(?=\S)",
    re.MULTILINE,
)
_MAY_BE_NUMBERED = re.compile(r"\d(?<![\d.$]\d)\d?(?:[)、]|[.:][^!-~])")
# Normalising would turn a footnote mark or a fraction into further digits, and a list's comma into a number's.
_SEPARATES = re.compile(r"[²³¹¼-¾⁰-₉⅐-⅟①-⒛]|\d\ufe0f?\u20e3")
_LIST_COMMA = re.compile(r"(?<![０-９])，")
_DASH_AFTER_WORD = re.compile(r"(?<=[a-z]{2})–")
_PLAIN_FORMS = {
    **dict.fromkeys("‐‑‒–−", "-"),
    **dict.fromkeys("‘’‚‛ʼ′´", "'"),
    **dict.fromkeys("“”„‟«»「」『』", '"'),
    "―": "—",
    "ß": "ss",
    "ẞ": "SS",
    "٫": ".",
    "٬": ",",
    "،": ",",
    "؟": "?",
    "\ufe0f": "",
}
# Normalising takes quadratic time on a long run of combining marks.
_PIECE = re.compile(r".{1,500}(?:\s|\Z)|.{1,500}", re.DOTALL)
# Most short replies and nearly all phrases have nothing to take out.
_PLAIN_LINE = re.compile(r"(?![-+ ])(?:[A-Za-z0-9.,:;!?'\"()/@%+=-]++|\$(?=\d)| (?! |\Z))++")
_BLANK_LINES = re.compile(r"\n\s*\n")
_SPACES = re.compile(r"[^\S\n]{2,}|[^\S\n ]")


class VisibleText(NamedTuple):
    """A message's plain text. What was struck out or hidden follows at the end, since a secret in it is still out."""

    text: str
    hidden_from: int


def visible_text(message: str) -> VisibleText:
    if _PLAIN_LINE.fullmatch(message):
        return VisibleText(text := _without_numbering(message), len(text))
    text = _LINE_START.sub(_bullet, plain_characters(_without_reasoning(message)))
    hidden: list[str] = []
    if _MARKUP.search(text):
        text = _without_markup(text, hidden)
    text = _without_numbering("\n".join(line.strip() for line in _SPACES.sub(" ", text).split("\n"))).strip()
    text = _BLANK_LINES.sub("\n\n", text)
    return VisibleText("\n\n".join([text, *(" ".join(part.split()) for part in hidden)]), len(text))


def plain_characters(text: str) -> str:
    """One form for each letter, digit, hyphen, quote and space."""
    if text.isascii():
        return text
    text = _DASH_AFTER_WORD.sub("—", _LIST_COMMA.sub(", ", _SEPARATES.sub("; ", text))).replace("´", "'")
    text = "".join(unicodedata.normalize("NFKC", piece) for piece in _PIECE.findall(text))
    return text.translate({ord(char): _plain_form(char) for char in set(text)})


def _plain_form(char: str) -> str:
    if char.isdecimal():
        return str(int(char))
    return "" if unicodedata.category(char) == "Cf" else _PLAIN_FORMS.get(char, char)


def _without_reasoning(text: str) -> str:
    kept: list[str] = []
    position, inside = 0, False
    for tag in _REASONING_TAG.finditer(text):
        if tag["opens"] and not inside:
            kept.append(text[position : tag.start()])
            position = tag.start()
        elif not tag["opens"]:
            # A chat template may open the first tag itself. A stray one further on hides nothing.
            if position and not inside:
                kept.append(text[position : tag.start()])
            position = tag.end()
        inside = bool(tag["opens"])
    cut_off = inside and (not position or not kept[-1].strip() or kept[-1].endswith("\n"))
    return " ".join([*kept, "" if cut_off else text[position:]])


def _bullet(match: re.Match[str]) -> str:
    return f"{BULLET} " if match[1] else ""


def _without_markup(text: str, hidden: list[str]) -> str:
    targets: list[str] = []

    def set_aside(place: list[str], part: str | None, shown: str = "") -> str:
        if part:
            place.append(part)
        return shown

    text = _STRUCK.sub(lambda match: set_aside(hidden, match[1] or match[2] or match[3]), text)
    text = _LINK.sub(lambda match: set_aside(targets, match[2], match[1]), text)
    text = _BLOCK_TAG.sub("\n", _INLINE_TAG.sub(lambda match: set_aside(targets, match[1]), text))
    if "{" in text:
        text = re.sub(r"(?<=\d)\{([,.])\}", r"\1", text)
        for _ in range(3):
            text = _LATEX_GROUP.sub(r"\1", text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    if "&" in text:
        # Without its semicolon, `&copy` is more likely part of an address.
        text = plain_characters(re.sub(r"&#?\w{1,10};", lambda match: html.unescape(match[0]), text))
    return "\n\n".join([text, *targets])


def _without_numbering(text: str) -> str:
    """A number that stands alone before a full stop may be the answer, so a marker needs its neighbours."""
    if not _MAY_BE_NUMBERED.search(text):
        return text
    numbers = {int(match["n"]) for match in _NUMBERED.finditer(text) if match["n"]}

    def marker(match: re.Match[str]) -> str:
        n = int(match["n"] or 1)
        in_a_run = bool({n - 1, n + 1} & numbers)
        if match["line"] is not None:
            return f"{BULLET} " if n == 1 or in_a_run else match[0]
        return f"{BULLET} " if match["n"] and in_a_run and 1 in numbers else match[0]

    return _NUMBERED.sub(marker, text)
