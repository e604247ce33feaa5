"""Asks judges about a run's attempts, or about stored ones."""
