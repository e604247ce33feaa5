"""From a loaded spec to a compiled environment: a template database and a manifest. Start at `cache.CompileCache`."""
