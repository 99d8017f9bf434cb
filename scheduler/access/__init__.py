"""Finds out who is calling, and decides what they may do.

`authenticator.py` turns a token, a JWT or a client certificate into an identity. `rules.py` says which roles may call
which RPC. `rpc_check.py` applies both to every gRPC call, and the dashboard applies them to every page.
"""
