"""The agents that a run can drive: one adapter for each kind, behind `base.Agent`."""
