"""Our contender: the public Python API, with every check of the audit."""

import mcp_evalenv
from benchmarks.figures import DESK
from benchmarks.rivals.episodes import Episode, one_by_one, work

environment = mcp_evalenv.load(DESK)


def passes(episode: Episode) -> bool:
    with environment.start("refund") as attempt:
        for tool, args in episode.calls:
            attempt.call(tool, args)
        attempt.finish(reply=episode.reply)
        verdict = attempt.audit().verdict
    assert verdict in ("passed", "failed"), verdict
    return verdict == "passed"


if __name__ == "__main__":
    work(one_by_one(passes))
