"""The checks of an audit: goals, forbidden patterns, allowances, unexpected changes and limits."""
