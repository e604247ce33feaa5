"""`verify`: checks that a home still holds what was stored in it."""
