"""TLS for every listener: its settings, and failed handshakes that say why."""

import logging
import ssl
from functools import partial
from typing import Any

from keepwhile.actors.host.mqtt_listeners import MqttListener
from keepwhile.actors.host.reloading import LiveSettings
from keepwhile.actors.host.settings import Settings, StartupError
from keepwhile.actors.host.settings_file import listening_ports

log = logging.getLogger(__name__)


class _Handshake(ssl.SSLObject):
    """The event loop drops a failed handshake without a word to the client or the log."""

    outgoing: ssl.MemoryBIO
    _failure: ssl.SSLError | None = None

    def do_handshake(self) -> None:
        if self._failure is not None:
            raise self._failure
        try:
            super().do_handshake()
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError, ssl.SSLSyscallError):
            raise
        except ssl.SSLError as error:
            log.info("a TLS handshake failed: %s", error)
            if not self.outgoing.pending:
                raise
            # This makes the loop send the alert. The client's next move, or the timeout, ends it.
            self._failure = error
            raise ssl.SSLWantReadError from None


class _Context(ssl.SSLContext):
    """A listener keeps its context for good, so that one passes new clients on to the latest."""

    sslobject_class = _Handshake
    latest: ssl.SSLContext | None = None

    def wrap_bio(
        self, incoming: ssl.MemoryBIO, outgoing: ssl.MemoryBIO, *more: Any, **options: Any
    ) -> ssl.SSLObject:
        wrapped = ssl.SSLContext.wrap_bio(self.latest or self, incoming, outgoing, *more, **options)
        assert isinstance(wrapped, _Handshake)
        wrapped.outgoing = outgoing
        return wrapped


def wants_tls(settings: Settings) -> bool:
    return any(name.endswith("s_port") for name in listening_ports(settings))


def reloadable_context(live: LiveSettings) -> ssl.SSLContext:
    """Each reload reads the files again, whether or not their names have changed."""
    context = tls_context(live.settings)
    live.on_reload(lambda coming: partial(setattr, context, "latest", tls_context(coming)))
    return context


def listener_context(live: LiveSettings, listener: MqttListener) -> ssl.SSLContext:
    """Each reload reads the files that this listener started with again."""
    context = tls_context(listener.settings)
    live.on_reload(lambda _: partial(setattr, context, "latest", tls_context(listener.settings)))
    return context


def tls_context(settings: Settings) -> ssl.SSLContext:
    if not settings.tls_cert_file:
        raise StartupError("a TLS port is set, but tls_cert_file is not")
    context = _Context(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    try:
        context.load_cert_chain(settings.tls_cert_file, settings.tls_key_file or None)
    except OSError as error:
        files = (
            f"tls_cert_file '{settings.tls_cert_file}' or tls_key_file '{settings.tls_key_file}'"
        )
        raise StartupError(f"cannot load {files}: {error}") from None
    if settings.tls_client_certificates != "off":
        try:
            context.load_verify_locations(settings.tls_ca_file)
        except OSError as error:
            raise StartupError(f"client certificates need a tls_ca_file: {error}") from None
        required = settings.tls_client_certificates == "required"
        context.verify_mode = ssl.CERT_REQUIRED if required else ssl.CERT_OPTIONAL
    return context
