"""The /admin routes, by which an operator manages attempts from afar, and their client."""
