"""Statistics: a run's figures, their intervals, and the test behind `compare`."""
