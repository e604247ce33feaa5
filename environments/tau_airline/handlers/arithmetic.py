"""The `calculate` tool. An agent's expression is parsed and walked, never run."""

import ast
import math
import operator
import re
from collections.abc import Callable

from mcp_evalenv import Context, Refusal

_LONGEST_EXPRESSION = 2000
_ARITHMETIC = re.compile(r"[0-9+\-*/(). ]*")
_SIGNS: dict[type, int] = {ast.UAdd: 1, ast.USub: -1}
_OPERATIONS: dict[type, Callable[[float, float], float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    # In doubles, so that 9**9**9 overflows at once.
    ast.Pow: math.pow,
}


def calculate(ctx: Context, expression: str) -> float:
    if len(expression) > _LONGEST_EXPRESSION:
        raise Refusal("bad_expression", f"The expression is longer than {_LONGEST_EXPRESSION:,} characters.")
    if not _ARITHMETIC.fullmatch(expression):
        raise Refusal("bad_expression", "Use only digits, spaces and + - * / ( ) .")
    try:
        value = float(_value(ast.parse(expression.strip(), mode="eval").body))
    except (SyntaxError, RecursionError, MemoryError):
        raise Refusal("bad_expression", "The expression is malformed, or nested too deeply.") from None
    except (ArithmeticError, ValueError):
        value = math.nan
    if not math.isfinite(value):
        raise Refusal("bad_expression", "The expression divides by zero, or has no real value that is small enough.")
    return round(value, 2)


def _value(node: ast.expr) -> float:
    match node:
        case ast.Constant(value=int() | float() as number):
            return number
        case ast.UnaryOp(op=sign, operand=operand):
            return _SIGNS[type(sign)] * _value(operand)
        case ast.BinOp(left=left, op=operation, right=right):
            return _OPERATIONS[type(operation)](_value(left), _value(right))
    raise SyntaxError
