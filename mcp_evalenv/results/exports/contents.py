"""What an archive holds.

run.json                         a `StoredRun`
notes/ATTEMPT.json               its `Notes`
references/ID.json               a `RecordedReference` by case, for an environment that has handlers
attempts/, compiled/, templates/ as in a parcel
"""

from typing import Annotated, Any

from pydantic import ConfigDict, Field

from mcp_evalenv.results.records import AgentTrace, Result, RunPlan, StoredModel

RUN = "run.json"
PARCEL_INDEX = "parcel.json"
PARCEL_FOLDERS = ("attempts/", "compiled/", "templates/")

_Time = Annotated[float, Field(gt=0, lt=1e11)]


class StoredRun(StoredModel):
    """A run as an archive holds it."""

    id: str = Field(pattern=r"^[0-9a-z]{1,64}$")
    started: _Time
    finished: _Time | None
    plan: RunPlan
    results: list[Result]


class StoredOutput(StoredModel):
    """An agent's output file as an archive holds it."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    path: str
    size: int = Field(ge=0, lt=2**63)
    content: bytes | None


class ArchivedJudgment(StoredModel):
    """A judgment and its transcript as an archive holds them."""

    fingerprint: str
    created: _Time
    judgment: dict[str, Any]
    transcript: dict[str, Any]


class Notes(StoredModel):
    """All that is kept of an attempt beside its log."""

    trace: AgentTrace | None
    outputs: list[StoredOutput]
    judgments: list[ArchivedJudgment]
    """Oldest first."""


def attempts_of(results: list[Result]) -> list[str]:
    """Each result's own comes after those that were retried."""
    ids = (attempt.id for result in results for attempt in (*result.retries, result))  # type: ignore[attr-defined]
    return list(dict.fromkeys(filter(None, ids)))
