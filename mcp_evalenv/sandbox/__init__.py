"""Sandboxes, in which agents' processes run. `base` has the protocols, and `registry` finds a provider by name."""
