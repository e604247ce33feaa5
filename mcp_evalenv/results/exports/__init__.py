"""Runs and attempts as files: our own archive, and the formats of other tools."""
