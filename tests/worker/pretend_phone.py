"""A phone's side of adb's protocol on loopback, and a real adb server that reaches nothing else."""

import contextlib
import os
import socket
import struct
import subprocess
import threading
import uuid

from tests.clients import tools
from tests.harness import free_port, wait_until

_HEADER = struct.Struct("<4sIIIII")
# The phone's shell is the host's, with the two commands replaced that would describe the host.
_PRELUDE = """
getprop() { if [ $# = 0 ]; then echo "$PROPERTIES"; else echo "$PROPERTIES" | sed -n "s/^.$1.: .\\(.*\\).$/\\1/p"; fi; }
cat() { echo "$BOOT_ID"; }
"""


class Phone:
    def __init__(self, serial, **properties):
        self.properties = {
            "ro.serialno": serial,
            "ro.product.model": "Pixel 8",
            "ro.build.version.sdk": "34",
            "ro.product.cpu.abilist": "arm64-v8a,armeabi",
            "sys.boot_completed": "1",
        } | {name.replace("_", "."): value for name, value in properties.items()}
        self.boot_id, self.is_hung, self.unanswered = str(uuid.uuid4()), False, 0
        self._sockets = []

    def listen(self):
        """Opens one more way to this phone, and returns the name that adb gives it."""
        listener = socket.create_server(("127.0.0.1", 0))
        self._sockets.append(listener)
        threading.Thread(target=self._serve, args=(listener,), daemon=True).start()
        return f"127.0.0.1:{listener.getsockname()[1]}"

    def close(self):
        for one in self._sockets:
            with contextlib.suppress(OSError), one:
                one.shutdown(socket.SHUT_RDWR)

    def _serve(self, listener):
        with contextlib.suppress(OSError):
            while True:
                self._sockets.append(connection := listener.accept()[0])
                self._talk(connection)

    def _talk(self, connection):
        def send(command, first, second, data=b""):
            magic = int.from_bytes(command, "little") ^ 0xFFFFFFFF
            connection.sendall(_HEADER.pack(command, first, second, len(data), sum(data), magic) + data)

        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with connection.makefile("rb") as stream:
            while len(header := stream.read(_HEADER.size)) == _HEADER.size:
                command, theirs, _, size, _, _ = _HEADER.unpack(header)
                data = stream.read(size)
                if command == b"CNXN":
                    send(b"CNXN", 0x01000000, 256 * 1024, b"device::ro.product.name=pretend;features=")
                elif command == b"OPEN" and self.is_hung:
                    self.unanswered += 1
                elif command == b"OPEN" and data.startswith(b"shell:"):
                    output = self._run(data[6:].rstrip(b"\0").decode())
                    send(b"OKAY", theirs, theirs)
                    send(b"WRTE", theirs, theirs, output or b"\n")
                elif command == b"OPEN":
                    send(b"CLSE", 0, theirs)
                elif command == b"OKAY":
                    send(b"CLSE", theirs, theirs)

    def _run(self, script):
        properties = "\n".join(f"[{name}]: [{value}]" for name, value in self.properties.items())
        env = {"PATH": os.defpath, "PROPERTIES": properties, "BOOT_ID": self.boot_id}
        return subprocess.run(["sh", "-c", _PRELUDE + script], env=env, stdout=subprocess.PIPE).stdout


class AdbServer:
    """It has a port of its own, and looks for no phone on USB, on emulators' ports or through mDNS."""

    def __init__(self, home):
        self.port, self._phones = free_port(), []
        self.env = {
            "PATH": f"{tools.adb().parent}:{os.environ['PATH']}",
            "HOME": str(home),
            "ANDROID_ADB_LOG_PATH": str(home / "adb.log"),
            "ANDROID_ADB_SERVER_PORT": str(self.port),
            **dict.fromkeys(["ADB_USB", "ADB_EMU", "ADB_MDNS"], "0"),
        }
        self._process = subprocess.Popen([tools.adb(), "server", "nodaemon"], env=self.env, stderr=subprocess.DEVNULL)
        wait_until(self._is_listening, "the adb server")

    def _is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def run(self, *arguments):
        return subprocess.check_output([tools.adb(), *arguments], env=self.env, text=True, timeout=60)

    def plug(self, phone):
        self._phones.append(phone)
        name = phone.listen()
        assert "connected to" in self.run("connect", name)
        wait_until(lambda: f"{name}\tdevice" in self.run("devices"), "adb to list the phone")
        return name

    def unplug(self, name):
        self.run("disconnect", name)

    def close(self):
        self._process.kill()
        self._process.wait()
        for phone in self._phones:
            phone.close()
