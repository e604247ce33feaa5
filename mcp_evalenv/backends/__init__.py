"""What runs an environment's tools. `base` has the protocol, and each folder has one backend."""
