"""Reads a clone of τ-bench, and says what is wrong with a folder that is not one."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, Field, TypeAdapter, ValidationError, model_validator

from mcp_evalenv import EvalEnvError

DATA = Path("tau_bench/envs/airline/data")
RUNS = Path("historical_trajectories/gpt-4o-airline.json")

Record = dict[str, Any]
_Shape = TypeVar("_Shape")


class Action(BaseModel):
    name: str
    kwargs: Record


class Task(BaseModel):
    instruction: str
    actions: list[Action]
    outputs: list[str]


class _Info(BaseModel):
    task: Task
    reward_info: Record | None


class Message(BaseModel):
    role: Literal["system", "user", "assistant", "tool"]
    content: str | None = None
    name: str | None = None
    tool_calls: list[Record] | None = None


class Run(BaseModel):
    task_id: int = Field(ge=0)
    trial: int
    reward: float
    info: _Info
    traj: list[Message]

    @model_validator(mode="after")
    def _starts_with_the_policy(self) -> "Run":
        if not (self.traj and self.traj[0].role == "system" and self.traj[0].content):
            raise ValueError("traj must start with the policy, as a system message")
        return self

    def __str__(self) -> str:
        return f"{self.case} trial {self.trial}"

    @property
    def case(self) -> str:
        return f"task-{self.task_id}"

    @property
    def stopped(self) -> str | None:
        return "τ-bench's step limit" if self.info.reward_info is None else None


class _PaymentMethod(BaseModel):
    source: str
    amount: float | None = Field(default=None, strict=True, allow_inf_nan=False)

    @model_validator(mode="after")
    def _has_a_balance(self) -> "_PaymentMethod":
        if self.source in ("gift_card", "certificate") and self.amount is None:
            raise ValueError(f"a {self.source} needs an amount")
        return self


class _User(BaseModel):
    payment_methods: dict[str, _PaymentMethod]


class _Flight(BaseModel):
    dates: dict[str, Record]


@dataclass
class Clone:
    users: dict[str, Record]
    reservations: dict[str, Record]
    flights: dict[str, Record]
    runs: list[Run]
    """By task, then by trial."""


def read_clone(folder: Path) -> Clone:
    users, reservations, flights = (folder / DATA / f"{name}.json" for name in ("users", "reservations", "flights"))
    if missing := [path for path in (users, reservations, flights, folder / RUNS) if not path.is_file()]:
        cause = f"it lacks {missing[0].relative_to(folder)}" if folder.is_dir() else "there is no such folder"
        raise EvalEnvError(
            f"{folder} is not a clone of τ-bench: {cause}\n"
            "  Give the top folder of github.com/sierra-research/tau-bench, which holds "
            f"{DATA.parts[0]}/ and {RUNS.parts[0]}/."
        )
    runs = _read(folder / RUNS, TypeAdapter(list[Run]))[1]
    return Clone(
        users=_read(users, TypeAdapter(dict[str, _User]))[0],
        reservations=_read(reservations, TypeAdapter(dict[str, Record]))[0],
        flights=_read(flights, TypeAdapter(dict[str, _Flight]))[0],
        runs=sorted(runs, key=lambda run: (run.task_id, run.trial)),
    )


def _read(path: Path, shape: TypeAdapter[_Shape]) -> tuple[Any, _Shape]:
    """The file's JSON as it stands, and as the shape reads it."""
    try:
        if data := json.loads(path.read_bytes()):
            return data, shape.validate_python(data)
        problem = f"{path}: it holds no records"
    except OSError as error:
        raise EvalEnvError(f"cannot read {path}: {error.strerror}") from None
    except json.JSONDecodeError as error:
        problem = f"{path}:{error.lineno}: not valid JSON: {error.msg}"
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"{path}: {'.'.join(map(str, first['loc'])) or 'the top level'}: {first['msg']}"
    except (ValueError, RecursionError):
        problem = f"{path}: not JSON text in UTF-8, or nested too deeply"
    raise EvalEnvError(f"{problem}\n  Restore the file as τ-bench has it at commit 59a200c.")
