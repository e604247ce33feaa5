"""The judge, which explains an audit and never replaces it, and the access to models that agents share with it."""
