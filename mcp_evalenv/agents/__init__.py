"""The agents that a run can drive: one small adapter a file, behind `protocol.Agent`."""
