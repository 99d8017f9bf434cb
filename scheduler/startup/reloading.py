"""Reads the files that a server's settings name, and gives a running server their new contents."""

import asyncio
import logging
import ssl
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from ...common.errors import SetupError
from ...common.limits import MIB
from ..engine import Resources
from ..transport.interface import Tls, Transport
from ..web.serving import WebCertificate
from .config import Config, read_config
from .settings import Settings

if TYPE_CHECKING:
    from ..access.authenticator import Authenticator

log = logging.getLogger(__name__)

DEFAULT_CACHE_BYTES_MIN = 8 * MIB


class Files(NamedTuple):
    config: Config
    tls: Tls | None = None
    web_tls: ssl.SSLContext | None = None


def read_files(settings: Settings) -> Files:
    config = read_config(settings.config) if settings.config else Config()
    if config.trust and not settings.auth:
        raise SetupError(f"{settings.config} says whom to let in, but everyone would be: pass --auth")
    if not (settings.tls_cert or settings.tls_key or settings.tls_client_ca):
        return Files(config)
    # This import loads cryptography, which would slow the start of a server that does not need it.
    from ..access.tls import server_credentials, web_context

    tls = server_credentials(settings.tls_cert, settings.tls_key, settings.tls_client_ca)
    assert settings.tls_cert and settings.tls_key
    return Files(config, tls, None if settings.http == "off" else web_context(settings.tls_cert, settings.tls_key))


def configured_resources(settings: Settings, config: Config) -> dict[str, Any]:
    """Returns the fields of `Resources` that depend on the configuration file."""
    return {
        "vocabulary": config.vocabulary,
        "presets": config.presets,
        "preset_instances": config.preset_instances,
        "on_demand": config.on_demand,
        "policy": replace(
            config.policy,
            unmatched_timeout=settings.unmatched_timeout,
            unwatched_timeout=settings.unwatched_timeout,
            bot_timeout=settings.bot_timeout,
            has_limited_readers=settings.auth,
        ),
        "cache_bytes_max": settings.max_action_cache
        or config.max_action_cache
        or max(settings.max_storage // 10, DEFAULT_CACHE_BYTES_MIN),
        "history_bytes_max": settings.max_history or config.max_history,
    }


@dataclass
class Reloader:
    settings: Settings
    files: Files
    resources: Resources
    transport: Transport
    web_certificate: WebCertificate
    authenticator: "Authenticator | None"

    async def reload(self) -> None:
        """Takes all of the files, or none if one is bad."""
        try:
            files = await asyncio.to_thread(read_files, self.settings)
            if files.tls and files.tls != self.files.tls:
                await self.transport.renew(files.tls)
        except SetupError as error:
            log.error("not reloaded, so the old configuration and certificates stay: %s", error)
            self.resources.counters.is_reload_failed = True
            return
        self.web_certificate.context = files.web_tls
        if self.authenticator:
            self.authenticator.adopt(files.config.trust)
        if files.config.engine_sections != self.files.config.engine_sections:
            self.resources.reconfigure(**configured_resources(self.settings, files.config))
        self.files, self.resources.counters.is_reload_failed = files, False
        log.info("reloaded the configuration and certificates")
