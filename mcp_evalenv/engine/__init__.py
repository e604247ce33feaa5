"""SQLite on a copy-on-write overlay of an immutable template.

A `Catalog` is a template with its entities. An `InitialState` is one case's start on it, a `History` is one attempt's
writes on that, and a `Transaction` adds one. Threads may share a catalog and an initial state, but not the others.
"""
