"""The audit: a pure function from a case's rules and an attempt's evidence to a verdict.

Start at `verdict.audit`. This package is internal; its public face is `mcp_evalenv`.
"""
