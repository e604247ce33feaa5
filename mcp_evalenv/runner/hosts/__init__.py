"""Where a run's attempts live and are served: in its own home, or on a server elsewhere."""
