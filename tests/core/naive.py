"""The requirement language once more, written plainly from its table and sharing no code with the core."""

import re
from fractions import Fraction
from itertools import permutations

PASS_THROUGH = {"unixUID", "unixGID", "network", "dockerNetwork", "recycle-runner", "persistentWorkerKey"}
KEYS = {"OSFamily": "os", "ISA": "isa", "Arch": "isa"}
VALUES = {"darwin": "macos", "amd64": "x86-64", "x86_64": "x86-64", "aarch64": "arm-a64", "arm64": "arm-a64"}
UNITS = {"": 1, "MB": 10**6, "GB": 10**9, "MiB": 2**20, "GiB": 2**30}


def amount(text):
    match = re.fullmatch(r"(\d+(?:\.\d+)?)(|MB|GB|MiB|GiB)", text)
    return Fraction(match[1]) * UNITS[match[2]] if match else None


def _plain(key, value):
    return VALUES.get(value.lower(), value.lower()) if KEYS.get(key, key) in ("os", "isa") else value


def _compare(value, sign, bound):
    if all(re.fullmatch(r"\d+(\.\d+)*", text) for text in (value, bound)):
        have, want = (([int(part) for part in text.split(".")] + [0] * 8)[:8] for text in (value, bound))
    else:
        have, want = amount(value), amount(bound)
        if have is None or want is None:
            return False
    return {">=": have >= want, "<=": have <= want, ">": have > want, "<": have < want}[sign]


def _meets(key, need, properties):
    values = {_plain(k, v) for k, v in properties if KEYS.get(k, k) == KEYS.get(key, key)}

    def has(value):
        return _plain(key, value) in values or "*" in values

    if key == "container-image":
        return has(need)
    if need.startswith("="):
        return has(need[1:])
    if need == "*":
        return bool(values)
    if need.startswith("!"):
        return _plain(key, need[1:]) not in values
    if match := re.fullmatch(r"([<>]=?)(.*)", need):
        return any(value == "*" or _compare(value, *match.groups()) for value in values)
    return all(map(has, need.split("&"))) if "&" in need else any(map(has, need.split("|")))


def meets_all(needs, properties):
    alternatives = {}
    for key, need in needs:
        met = _meets(key, need, properties)
        if key in ("os", "isa", "Arch", "OSFamily") and need != "*" and "&" not in need and need[0] not in "!<>":
            alternatives[key] = alternatives.get(key, False) or met
        elif not met:
            return False
    return all(alternatives.values())


def resources(pairs):
    return {key: amount(value) for key, value in pairs if key.startswith("resources:") and value != "*"}


def labels(needs):
    by_label = {}
    for key, need in needs:
        if key.startswith("device:"):
            _, label, device_key = key.split(":", 2)
            by_label.setdefault(label, []).append((device_key, need))
    return by_label


def host_fits(needs, bot_id, host):
    wants_network = any(key in ("network", "dockerNetwork") and value != "off" for key, value in needs)
    if wants_network and ("network", "off") in host:
        return False
    plain = [(k, v) for k, v in needs if k not in PASS_THROUGH and not k.startswith(("device:", "resources:"))]
    return meets_all(plain, [*host, ("id", bot_id)])


def is_assignment(needs, devices, handles):
    """`devices` has properties by handle, and `handles` a handle by label."""
    wanted = labels(needs)
    return (
        wanted.keys() == handles.keys()
        and len(set(handles.values())) == len(handles)
        and all(h in devices and meets_all(wanted[label], [*devices[h], ("id", h)]) for label, h in handles.items())
    )


def fits(needs, bot_id, host, devices, used=None):
    """`devices` are the free ones, and `used` what is held of each resource."""
    totals, wanted = resources(host), labels(needs)
    return (
        host_fits(needs, bot_id, host)
        and all(not n or (used or {}).get(key, 0) + n <= totals.get(key, 0) for key, n in resources(needs).items())
        and any(
            is_assignment(needs, devices, dict(zip(wanted, handles, strict=True)))
            for handles in permutations(devices, len(wanted))
        )
    )
