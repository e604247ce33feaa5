"""Reserved for the judge, which explains an audit and never replaces it. It holds no code yet."""
