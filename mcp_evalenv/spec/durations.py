"""Durations, as in `20m` or `1h30m`."""

import re
from typing import Annotated

from pydantic import AfterValidator

from evalenv_common.model import Text
from evalenv_common.text import show

_UNITS = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
_DURATION = re.compile(r"(?:([0-9]{1,12})d ?)?(?:([0-9]{1,12})h ?)?(?:([0-9]{1,12})m ?)?(?:([0-9]{1,12})s)?")
_MOST_DAYS = 36_500


def seconds_of(duration: str) -> int:
    """Raises `ValueError`, whose two lines are the cause and the mend."""
    if not duration or not (found := _DURATION.fullmatch(duration)):
        raise ValueError(f"{show(duration)} is no duration\nWrite whole d, h, m and s, as in 20m, 1h30m or 2d.")
    seconds = sum(int(count or 0) * unit for count, unit in zip(found.groups(), _UNITS.values(), strict=True))
    if not 0 < seconds <= _MOST_DAYS * _UNITS["d"]:
        raise ValueError(f"{duration} is out of range\nA duration is from 1s to {_MOST_DAYS}d.")
    return seconds


def show_duration(seconds: int) -> str:
    parts = []
    for letter, unit in _UNITS.items():
        count, seconds = divmod(seconds, unit)
        parts += [f"{count}{letter}"] if count else []
    return "".join(parts)


def _checked(duration: str) -> str:
    # A case template's placeholder is checked once it is filled.
    if "{{" not in duration:
        seconds_of(duration)
    return duration


Duration = Annotated[Text, AfterValidator(_checked)]
