"""`check`: proves a case by running right and wrong solutions in the live environment. Start at `command.check`."""
