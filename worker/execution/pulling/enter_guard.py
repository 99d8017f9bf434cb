"""Runs inside an empty network namespace: `enter_guard.py DESCRIPTOR PROGRAM [ARGUMENT...]`.

It opens a port there, sends the listening socket to `address_guard.py`, and becomes the program, with that port as its
proxy. It is run as a script, so it imports nothing of Matchyard's.
"""

import os
import socket
import sys

if __name__ == "__main__":
    listener, control = socket.create_server(("127.0.0.1", 0)), socket.socket(fileno=int(sys.argv[1]))
    socket.send_fds(control, [b"."], [listener.fileno()])
    proxy = f"http://127.0.0.1:{listener.getsockname()[1]}"
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    os.execve(sys.argv[2], sys.argv[2:], env | {"HTTPS_PROXY": proxy, "HTTP_PROXY": proxy})
