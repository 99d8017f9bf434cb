"""Which hosts and addresses --fetch-from allows. Nothing here makes a connection."""

import pytest

from matchyard.common.errors import BadRequest, Denied
from matchyard.scheduler.assets.origins import Origins, parse_rule

PUBLIC = "93.184.216.34"
PRIVATE = [
    *("127.0.0.1", "10.1.2.3", "172.16.0.1", "192.168.1.1", "100.64.0.1", "0.0.0.0", "224.0.0.1", "255.255.255.255"),
    *("::1", "::", "fd00::1", "ff02::1", "::ffff:100.64.0.1", "::7f00:1", "64:ff9b::7f00:1", "2002:7f00:1::"),
]
LINK_LOCAL = ["169.254.1.1", "fe80::1", "::ffff:169.254.1.1"]


def allows(rules, host, address=PUBLIC, port=443):
    origins = Origins([parse_rule(rule) for rule in rules.split()])
    try:
        origins.check_host(host, port)
        origins.check_address(host, port, address)
    except Denied:
        return False
    return True


def test_a_rule_covers_whole_names_and_its_own_port():
    assert allows("Example.COM", "example.com.") and allows("*.example.com", "a.b.example.com") and allows("*", "any")
    assert not any(allows("*.example.com", host) for host in ("example.com", "badexample.com", "a.example.com.bad"))
    assert not allows("", "example.com") and not allows("example.com", "a.example.com")
    assert [allows("example.com:8443", "example.com", port=port) for port in (8443, 443)] == [True, False]


@pytest.mark.parametrize(
    "start", ["other.test\\", "other.test%2f", "other.test;", "other.test ", "other.test\0", "::1%"]
)
def test_a_pattern_covers_no_host_that_a_proxy_might_read_as_another(start):
    assert not allows("*.example.com", f"{start}.example.com")


@pytest.mark.parametrize("address", PRIVATE + LINK_LOCAL)
def test_only_naming_it_outright_reaches_a_private_address(address):
    outright = f"[{address}]" if ":" in address else address
    assert not allows("* *.corp", "mirror.corp", address) and not allows("* 1*", address, address)
    assert allows(outright, address, address) and allows(f"*.corp {outright}", "mirror.corp", address)
    assert not allows(f"* {outright}:80", address, address)
    assert allows("mirror.corp", "mirror.corp", address) == (address in PRIVATE)


@pytest.mark.parametrize("text", ["", "https://example.com", "example.com/path", "a,b", "host:0", "host:70000", "::1"])
def test_what_is_no_host_is_refused_with_examples(text):
    with pytest.raises(BadRequest, match=r"write github\.com"):
        parse_rule(text)
