from mcp_evalenv.viewer.views import page

routes = page("/", "base.html", lambda _: {})
