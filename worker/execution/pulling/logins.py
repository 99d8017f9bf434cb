"""Checks the file of `--registry-auth`, and keeps what it holds out of messages. Only skopeo uses the logins."""

import base64
import json
import re
from pathlib import Path

from ....common.errors import SetupError
from ....common.limits import MIB

FILE_BYTES_MAX = MIB


def read_secrets(path: Path) -> list[str]:
    """Returns every secret in a Docker `config.json`, longest first. An error never quotes the file."""
    try:
        with path.open("rb") as file:
            data = file.read(FILE_BYTES_MAX + 1)
    except OSError as error:
        raise SetupError(f"cannot read --registry-auth {path}: {error.strerror}") from None
    try:
        if len(data) > FILE_BYTES_MAX:
            raise ValueError
        config = json.loads(data.decode())
        if not config.keys() & {"auths", "credHelpers", "credsStore"}:
            raise ValueError
        secrets = set()
        for entry in config.get("auths", {}).values():
            # The `base64` command wraps a long login, and skopeo reads it all the same.
            login = re.sub(r"[\r\n]", "", entry.get("auth", ""))
            _, colon, password = base64.b64decode(login, validate=True).decode(errors="replace").partition(":")
            if (login and not colon) or (entry.get("password") and not login):
                raise ValueError
            secrets |= {login, password.strip(), entry.get("identitytoken", "").strip()}
    except (ValueError, AttributeError, TypeError, RecursionError):
        raise SetupError(
            f"--registry-auth {path} is not a Docker config.json: it has to be up to 1 MiB of UTF-8 with no byte order "
            'mark, like {"auths": {"REGISTRY": {"auth": "USER:PASSWORD in base64"}}}'
        ) from None
    if "credsStore" in config and not any(secrets) and not config.get("credHelpers"):
        raise SetupError(
            f"--registry-auth {path} leaves its logins to a credsStore, which skopeo does not ask: "
            "name each registry under credHelpers, or make a file with `skopeo login --authfile FILE REGISTRY`"
        )
    return sorted(filter(None, secrets), key=len, reverse=True)


def without_secrets(text: str, secrets: list[str]) -> str:
    """Also drops the login and the query of each URL, which may name the account or sign a download."""
    for secret in secrets:
        for spelling in (secret, json.dumps(secret)[1:-1]):
            text = text.replace(spelling, "***")
    return re.sub(r"(\w+://[^\s?\"]*)\?[^\s\"]*", r"\1", re.sub(r"(?<=://)[^\s/]*@", "", text))
