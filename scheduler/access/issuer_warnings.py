"""Warns when the settings for a JWT issuer would let strangers in."""

import re

from ...common.text import clip
from .jwts import ROLE_CLAIM, Issuer

# These issuers sign a JWT for anyone. Each is listed with the claims that say whose JWT it is.
# The warning suggests the first of them.
_OWNER_CLAIMS = {
    "https://token.actions.githubusercontent.com": (
        *("repository_id", "repository_owner_id", "repository", "repository_owner", "enterprise", "enterprise_id"),
        *("sub", "workflow_ref", "actor", "actor_id"),
    ),
    "https://gitlab.com": (
        *("project_id", "namespace_id", "project_path", "namespace_path"),
        *("sub", "user_id", "user_login", "user_email", "groups_direct"),
    ),
    "https://accounts.google.com": ("hd", "email", "sub"),
}
_EMAIL_CLAIMS = ("email", "user_email")
_has_wildcard_in_first_name = re.compile(r"(repo:|project_path:)?[^/:@]*\*").match


def _leaves_owner_open(claim: str, pattern: str) -> bool:
    """Says whether a `*` stands in the owner's name, as in `repo:acme*`, which admits `repo:acme-strangers/x`.

    The owner of an email address is its domain. In every other claim, the owner's name comes first.
    """
    if claim in _EMAIL_CLAIMS:
        return "*" in pattern.rpartition("@")[2]
    return bool(_has_wildcard_in_first_name(pattern))


def warning_for(issuer: Issuer) -> str | None:
    name = clip(issuer.name, 200)
    if (owner_claims := _OWNER_CLAIMS.get(issuer.name)) is None:
        if issuer.default_role is None or issuer.required_claims:
            return None
        return (
            f"everyone who can get a JWT from {name} has the role {issuer.default_role} here, strangers too if that "
            "issuer serves them: add `required-claims` to its [[jwt]] entry"
        )
    if issuer.default_role is None and issuer.role_claim in (ROLE_CLAIM, *owner_claims):
        return None
    for claim, patterns in issuer.required_claims.items():
        if claim in owner_claims and not any(_leaves_owner_open(claim, pattern) for pattern in patterns):
            return None
    role = f"the role {issuer.default_role}" if issuer.default_role else "a role"
    return (
        f"anyone can get a JWT from {name}, and with it {role} here: in its [[jwt]] entry, "
        f"add `required-claims` that only yours have, such as `{owner_claims[0]}`"
    )
