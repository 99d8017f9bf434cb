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
# Matches a pattern whose `*` comes before the end of the owner's name: `repo:acme*` admits `repo:acme-strangers/x`.
_leaves_owner_open = re.compile(r"(repo:|project_path:)?[^/:@]*\*(?!@)").match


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
        if claim in owner_claims and not any(map(_leaves_owner_open, patterns)):
            return None
    role = f"the role {issuer.default_role}" if issuer.default_role else "a role"
    return (
        f"anyone can get a JWT from {name}, and with it {role} here: in its [[jwt]] entry, "
        f"add `required-claims` that only yours have, such as `{owner_claims[0]}`"
    )
