"""Runs the benchmarks, each in a process of its own, and prints a Markdown table. Exits 1 if a target is missed."""

import argparse
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

from benchmarks.figures import Unavailable, measure

NAMES = (
    "stored_episodes",
    "against_rivals",
    "http_calls",
    "stdio_start",
    "starting",
    "idle_memory",
    "audit_growth",
    "regrading",
    "waiting",
    "mcp_backend",
    "sandboxes",
    "python_agent",
    "processes",
    "python_backend",
)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)}; by default all")
    names = parser.parse_args().names or NAMES
    if unknown := set(names) - set(NAMES):
        parser.error(f"there is no benchmark {min(unknown)}")
    print("| measure | result | target | | detail |\n|---|---|---|---|---|")
    missed = False
    for name in names:
        try:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                figures = process.submit(measure, name).result()
        except Unavailable as why:
            print(f"| {name} | not measured | | | {why} |", flush=True)
            continue
        for figure in figures:
            missed |= not figure.met
            cells = [
                figure.measure,
                f"{float(f'{figure.value:.3g}'):,g}{figure.unit}",
                figure.target,
                figure.target and ("met" if figure.met else "MISSED"),
            ]
            print(f"| {' | '.join(cells)} | {figure.detail} |", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
