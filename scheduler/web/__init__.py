"""The server's HTTP side: the dashboard, the metrics and the health check.

`serving.py` runs the HTTP server, `app.py` routes each request and checks its caller, and `pages/` holds the pages.
A page gets its data by calling the server's gRPC services, as a client would.
"""
