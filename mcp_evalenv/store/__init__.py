"""The home: everything that is kept on disk. Start at `home.Home`."""
