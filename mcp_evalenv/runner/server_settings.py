"""Where a run's agents find their tools."""

from evalenv_common.model import Model, Text


class ServerSettings(Model):
    url: Text | None = None
    """A running server, whose /admin routes make the attempts. Without one, the run serves them itself."""
    listen: Text | None = None
    """HOST:PORT for the run's own server."""
    public_url: Text | None = None
    """The base at which agents reach the server."""
    owner: Text | None = None
    """Labels the attempts on a running server."""
