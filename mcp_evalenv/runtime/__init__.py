"""Attempts: validating, running and logging calls. Every transport ends in `attempt.Attempt.call`."""
