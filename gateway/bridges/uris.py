"""Brokers' addresses. They hold passwords, so no message about one repeats it."""

import ssl
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import parse_qsl, unquote, urlsplit

from keepwhile.actors.model.spelling import did_you_mean
from keepwhile.actors.model.vocabulary import Code, Refused

_PORTS = {"amqp": 5672, "amqps": 5671, "mqtt": 1883, "mqtts": 8883}
_TLS_OPTIONS = ("cacertfile", "certfile", "keyfile", "verify", "server_name_indication")
_NUMBERS = ("heartbeat", "connection_timeout", "channel_max", "frame_max")
# These tune Erlang's client, and change nothing that either broker sees.
_HINTS = ("depth", "versions", "fail_if_no_peer_cert", "customize_hostname_check")
_OPTIONS = (*_TLS_OPTIONS, *_NUMBERS, *_HINTS, "auth_mechanism")


@dataclass(frozen=True)
class Uri:
    """Without a host, it is a vhost of this broker."""

    scheme: str
    host: str
    port: int
    user: str | None
    password: str | None = field(repr=False)
    vhost: str
    options: dict[str, str]
    shown: str  # As it was written, but for the password.

    @classmethod
    def parse(cls, text: str, protocol: str, what: str) -> Self:
        def invalid(problem: str) -> Refused:
            return Refused(Code.INVALID, f"'{what}' {problem}")

        form = f"should look like {protocol}://USER:PASSWORD@HOST:PORT, with %XX for / ? # or @"
        try:
            parts = urlsplit(text.strip())
            port = parts.port
        except ValueError:
            raise invalid(form) from None
        # An @ behind the host means that a password was cut in two.
        misplaced = "@" in parts.path + parts.query or "#" in text or parts.path.count("/") > 1
        if not text.strip().lower().startswith((f"{protocol}://", f"{protocol}s://")) or misplaced:
            raise invalid(form)
        if not parts.hostname and (protocol == "mqtt" or port is not None):
            raise invalid("has no host")
        if port == 0:
            raise invalid("has the port 0")
        options = dict(parse_qsl(parts.query, keep_blank_values=True))
        for name, value in options.items():
            if name not in _OPTIONS:
                hint = did_you_mean(name, _OPTIONS) or f"; it may have {', '.join(_TLS_OPTIONS)}"
                raise invalid(f"has an option that is not supported{hint}")
            if name in _NUMBERS and not (value.isascii() and value.isdigit() and len(value) < 9):
                raise invalid(f"needs a whole number for '{name}'")
        if options.get("verify", "verify_peer") not in ("verify_peer", "verify_none"):
            raise invalid("needs verify_peer or verify_none for 'verify'")
        login = "" if parts.username is None else f"{parts.username}@"
        query = f"?{parts.query}" if parts.query else ""
        return cls(
            parts.scheme,
            parts.hostname or "",
            port or _PORTS[parts.scheme],
            None if parts.username is None else unquote(parts.username),
            None if parts.password is None else unquote(parts.password),
            unquote(parts.path[1:]) or "/",
            options,
            f"{parts.scheme}://{login}{parts.netloc.rpartition('@')[2]}{parts.path}{query}",
        )

    def tls(self) -> ssl.SSLContext | None:
        """Reads files, so keep it off the event loop."""
        if not self.scheme.endswith("s"):
            return None
        context = ssl.create_default_context(cafile=self.options.get("cacertfile"))
        if self.options.get("server_name_indication") == "disable":
            context.check_hostname = False
        if self.options.get("verify") == "verify_none":
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        if certificate := self.options.get("certfile"):
            # Without a password OpenSSL would ask the terminal for one.
            context.load_cert_chain(certificate, self.options.get("keyfile"), password="")
        return context
