"""A persistent worker whose request is Python code, one line in each argument. It also runs as a plain command.

It reports who ran the code as a line of JSON. `in_worker` lets the code misbehave only in a worker.
"""

import json
import os
import sys
import uuid

IDENTITY = uuid.uuid4().hex
in_worker, speaks_json, state = "--persistent_worker" in sys.argv, "--json" in sys.argv, {}


def work(arguments, inputs):
    state["requests"] = state.get("requests", 0) + 1
    names = globals() | {"inputs": inputs, "exit_code": 0, "value": None}
    exec("\n".join(arguments), names)
    report = {"worker": in_worker and IDENTITY, "requests": state["requests"], "value": names["value"]}
    return names["exit_code"], json.dumps(report) + "\n"


def say(data):
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def read_varint(source):
    first = next(source)
    return first if first < 128 else first & 127 | read_varint(source) << 7


def read_bytes(source):
    return bytes([next(source) for _ in range(read_varint(source))])


def fields(data):
    source = iter(data)
    return [(tag >> 3, read_bytes(source)) for tag in source]


def serve_proto():
    source = (byte[0] for byte in iter(lambda: sys.stdin.buffer.read(1), b""))
    while True:
        request = fields(read_bytes(source))
        inputs = [[value.decode() for _, value in fields(one)] for number, one in request if number == 2]
        code, output = work([value.decode() for number, value in request if number == 1], dict(inputs))
        reply = b"\x08" + varint(code) + b"\x12" + varint(len(output)) + output.encode()
        say(varint(len(reply)) + reply)


def serve_json():
    import base64

    for request in map(json.loads, sys.stdin):
        inputs = {one["path"]: base64.b64decode(one["digest"]).decode() for one in request["inputs"]}
        code, output = work(request["arguments"], inputs)
        say(json.dumps({"exitCode": code, "output": output, "more": 1}, indent=1).encode() + b"\n")


if in_worker:
    serve_json() if speaks_json else serve_proto()
else:
    with open(sys.argv[-1].removeprefix("@")) as flags:
        code, output = work(flags.read().splitlines(), None)
    os.write(2, output.encode())
    sys.exit(code)
