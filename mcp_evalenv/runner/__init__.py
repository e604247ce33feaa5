"""Runs agents on cases: planning, scheduling, budget and resume. Start at `run.run_async`."""
