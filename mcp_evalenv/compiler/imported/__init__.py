"""The spec's `database`: an author's own tables, as entities and in the template.

The tables are made anew and their rows copied over, so the template owes nothing to how the file was laid out.
"""
