"""The judge: a model or an agent that explains an audit and never replaces it. Start at `judging.judge`."""
