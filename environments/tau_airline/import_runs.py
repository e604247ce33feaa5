"""Bring τ-bench's recorded airline runs in as one run, for `mcp-evalenv report` and `compare`."""

import argparse
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import mcp_evalenv
from mcp_evalenv import EvalEnvError
from mcp_evalenv.runner.recordings import Recording, record_run

if TYPE_CHECKING:
    from .prepare import prepare
    from .tau_clone import Run, read_clone
else:
    from prepare import prepare
    from tau_clone import Run, read_clone


def recording_of(run: Run) -> Recording:
    messages = [message.model_dump(exclude_none=True) for message in run.traj]
    # τ-bench counts trials from 0.
    return Recording(run.case, run.trial + 1, messages, run.stopped)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clone", metavar="TAU_BENCH_DIR", type=Path, help="the top folder of a clone of τ-bench")
    parser.add_argument("--home", metavar="DIR", help="where to store it. Default: $MCP_EVALENV_HOME or ./.evalenv")
    args = parser.parse_args()
    try:
        clone = read_clone(args.clone)
        with TemporaryDirectory(prefix="tau-airline-") as scratch:
            prepare(clone, Path(scratch))
            environment = mcp_evalenv.load(scratch)
        run = record_run(environment, "gpt-4o", map(recording_of, clone.runs), home=args.home, name="τ-bench")
    except EvalEnvError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print(f"Stored {len(run.results)} recorded attempts as run {run.id}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
