"""Starts bubblewrap, and opens adb's port on the loopback of its sandbox before the command starts.

Tools that are built on ddmlib dial that port, whatever ADB_SERVER_SOCKET says. The bot runs this file as a script, so
it may import only the standard library. Its arguments are the relay's socket, the port, and bubblewrap's command line.
"""

import ctypes
import fcntl
import json
import os
import signal
import socket
import sys

_NS_GET_USERNS = 0xB701


def _join(namespace: int) -> None:
    if ctypes.CDLL(None, use_errno=True).setns(namespace, 0):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _hand_over_listener(info: int, port: int, relay: socket.socket) -> None:
    """A socket stays in the network in which it was made, so the bot can accept on it from outside."""
    with open(info, "rb") as file:
        if not (text := file.read()):  # bubblewrap has failed, and says why.
            return
    network = os.open(f"/proc/{json.loads(text)['child-pid']}/ns/net", os.O_RDONLY)
    _join(fcntl.ioctl(network, _NS_GET_USERNS))
    _join(network)
    # The loopback may not have its address yet, and it is the only interface there.
    with socket.create_server(("", port)) as listener:
        socket.send_fds(relay, [b"."], [listener.fileno()])


def main() -> None:
    relay_path, port, program, *arguments = sys.argv[1:]
    relay = socket.socket(socket.AF_UNIX)
    relay.connect(relay_path)
    os.chdir("/")
    (info, their_info), (their_block, _) = os.pipe(), os.pipe()
    if os.fork() == 0:
        # The command starts when this process ends, because that closes the pipe on which bubblewrap blocks.
        os.close(their_info)
        try:
            _hand_over_listener(info, int(port), relay)
        except OSError as error:
            print(f"matchyard: adb is reachable only through ADB_SERVER_SOCKET: {error}", file=sys.stderr)
        return
    # The sandbox holds the connection to the relay for as long as it lasts.
    options = []
    for flag, descriptor in (("--info-fd", their_info), ("--block-fd", their_block), ("--sync-fd", relay.fileno())):
        os.set_inheritable(descriptor, True)
        options += [flag, str(descriptor)]
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the command would inherit that.
        signal.signal(number, signal.SIG_DFL)
    os.execve(program, [arguments[0], *options, *arguments[1:]], {})


if __name__ == "__main__":
    main()
