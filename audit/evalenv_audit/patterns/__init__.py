"""Matching of patterns: values, calls, messages and jq. A new matcher goes in `matchers`."""
