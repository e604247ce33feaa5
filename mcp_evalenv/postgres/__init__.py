"""PostgreSQL: a server to make databases on, the loading of a dump, and its tables as SQLite holds them."""
