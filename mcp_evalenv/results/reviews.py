"""Records a person's verdict on an attempt, and turns it into an example of its case."""

import os
import time
from pathlib import Path

from mcp_evalenv.authoring.spec_edits import add_example, script_of
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.limits import MESSAGE_CHARACTERS
from mcp_evalenv.results.records import Review
from mcp_evalenv.results.stored_runs import read_review
from mcp_evalenv.runtime.log import storable
from mcp_evalenv.runtime.manager import AttemptManager
from mcp_evalenv.runtime.view import AttemptView
from mcp_evalenv.store.home import Home
from mcp_evalenv.store.reviews import ReviewRow, ReviewTable


def record_review(home: Home, attempt: str, review: Review | None) -> None:
    """In place of any earlier one. None takes the review back."""
    row = home.attempts.find(attempt)
    if review is None:
        ReviewTable(home.store).remove(row.id)
        return
    if row.finished is None:
        mend = f"Finish it first: mcp-evalenv attempt finish {row.id} --reply TEXT"
        raise EvalEnvError(f"attempt {row.id} is still open, so its evidence may change\n  {mend}")
    if len(review.note) > MESSAGE_CHARACTERS:
        raise EvalEnvError(f"the note is longer than the limit of {MESSAGE_CHARACTERS:,} characters")
    ReviewTable(home.store).put(row.id, ReviewRow(review.verdict, storable(review.note), time.time()))


def review_as_example(manager: AttemptManager, attempt: str, environment: str | os.PathLike[str]) -> Path:
    """Add the attempt's steps to its case, with the reviewer's verdict. Gives the file that was edited."""
    with manager.open(attempt) as opened:
        if (review := read_review(manager.home, opened.id)) is None:
            raise EvalEnvError(f"attempt {opened.id} has no review\n  Give it one with --verdict passed or failed.")
        name, cases = f"review of {opened.id}", manager.load_to_read(environment).compiled.manifest.cases
        if any(example["name"].startswith(name) for example in cases.get(opened.case, {}).get("examples", ())):
            mend = "Edit that one, or remove it and try again."
            raise EvalEnvError(f'the case {opened.case} has an example "{name}" already\n  {mend}')
        name = " ".join([name + ":" * bool(review.note), *review.note.split()])
        return add_example(manager, environment, opened.case, name, review.verdict, script_of(AttemptView(opened)))
