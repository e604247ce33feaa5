"""The SQL functions that authors get, and those that are replaced so that runs repeat."""

import math
from typing import Any

from evalenv_common.text import show
from evalenv_common.values import is_number, money_number
from mcp_evalenv.engine.call_scope import current_random
from mcp_evalenv.engine.failures import Fault, TooLarge
from mcp_evalenv.limits import SQL_VALUE_BYTES


def money(default_scale: int, amount: Any, scale: Any = None) -> float | None:
    if amount is None:
        return None
    try:
        number = amount if is_number(amount) else float(amount)
        return money_number(number, default_scale if scale is None else int(scale))
    except (ArithmeticError, ValueError):
        failure = TooLarge if amount in (math.inf, -math.inf) else Fault
        raise failure(f"money() takes a number, and got {show(amount)}") from None


def random() -> int:
    return current_random().getrandbits(64) - 2**63 or 1


def randomblob(size: Any) -> bytes:
    if not is_number(size) or size > SQL_VALUE_BYTES:
        raise Fault(f"randomblob() takes a size of at most {SQL_VALUE_BYTES:,}, and got {show(size)}")
    return current_random().randbytes(max(int(size), 1))


SEEDED: list[tuple[str, Any, int]] = [("random", random, 0), ("randomblob", randomblob, 1)]
