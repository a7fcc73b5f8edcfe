"""CURVE keys, and securing libzmq sockets with them. A key is 40 characters of Z85."""

import json
import logging
import os
import stat
import struct
from pathlib import Path
from typing import NamedTuple

import zmq
from zmq.auth.thread import ThreadAuthenticator
from zmq.utils import z85

from keepwhile.actors.host.settings import Settings, StartupError
from keepwhile.actors.link.sockets import Socket

log = logging.getLogger(__name__)

_KEY_CHARACTERS = 40
_KEY_FILE_BYTES_MAX = 4096
_ZAP_DOMAIN = "keepwhile"


class KeyPair(NamedTuple):
    public: str
    secret: str

    def __repr__(self) -> str:
        return f"KeyPair(public={self.public!r})"


class ServerKeys(NamedTuple):
    """A server's own keys, and the public keys that may connect to it."""

    own: KeyPair
    allowed: frozenset[str]


def key_bytes(key: str) -> bytes:
    """Raises ValueError, without showing the key, which may be a secret one."""
    try:
        if len(key) == _KEY_CHARACTERS:
            return bytes(z85.decode(key.encode("ascii")))
    except (KeyError, ValueError, struct.error):
        pass
    raise ValueError(f"a CURVE key is {_KEY_CHARACTERS} characters of Z85")


def key_text(key: bytes) -> str:
    return bytes(z85.encode(key)).decode()


def create_key_file(path: str | os.PathLike[str]) -> str:
    """Writes a new secret key that only its owner can read, and returns the public key.

    Never replaces a file.
    """
    public, secret = (key.decode() for key in zmq.curve_keypair())
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        file.write(f"# A secret CURVE key. Its public key is {public}\nsecret {secret}\n")
        file.flush()
        os.fsync(file.fileno())
    return public


def read_key_file(path: str | os.PathLike[str]) -> KeyPair:
    """Raises OSError or ValueError."""
    with Path(path).expanduser().open("rb") as file:
        data = file.read(_KEY_FILE_BYTES_MAX)
        if os.fstat(file.fileno()).st_mode & stat.S_IROTH:
            log.warning("every user can read the secret key in %s; run chmod 600 on it", path)
    text = data.decode(json.detect_encoding(data), errors="replace")
    found = [line[7:].strip() for line in text.splitlines() if line.startswith("secret ")]
    if len(found) != 1:
        raise ValueError("expected one line 'secret KEY', as `keepwhile keygen` writes")
    key_bytes(found[0])
    return KeyPair(zmq.curve_public(found[0].encode()).decode(), found[0])


def server_keys(settings: Settings) -> ServerKeys | None:
    """Returns None if CURVE is off. Half a configuration is an error, never an open door."""
    if not settings.curve_key_file:
        if settings.curve_allowed_keys:
            raise StartupError("curve_allowed_keys is set, but curve_key_file is not")
        return None
    try:
        own = read_key_file(settings.curve_key_file)
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise StartupError(
            f"cannot use curve_key_file {settings.curve_key_file}: {cause}"
        ) from None
    if not settings.curve_allowed_keys:
        raise StartupError("curve_key_file is set, but curve_allowed_keys lets nobody in")
    for number, key in enumerate(settings.curve_allowed_keys, 1):
        try:
            key_bytes(key)
        except ValueError as error:
            raise StartupError(f"key {number} of curve_allowed_keys is invalid: {error}") from None
    return ServerKeys(own, frozenset(settings.curve_allowed_keys))


def secure_client(socket: Socket, own: KeyPair, server_key: str) -> None:
    """Call it before `connect`."""
    socket.curve_secretkey = own.secret.encode()
    socket.curve_publickey = own.public.encode()
    socket.curve_serverkey = key_bytes(server_key)


class _AllowList(NamedTuple):
    """What `zmq.auth` asks about each client's key."""

    keys: frozenset[str]

    def callback(self, domain: str, key: bytes) -> bool:
        allowed = key.decode() in self.keys
        if not allowed:
            log.warning("refused the CURVE key %s", key.decode())
        return allowed


def secure_server(socket: Socket, keys: ServerKeys) -> ThreadAuthenticator:
    """Call it before `bind`, once in a context, and stop the result before that context ends."""
    authenticator = ThreadAuthenticator(socket.context)
    authenticator.configure_curve_callback(_ZAP_DOMAIN, _AllowList(keys.allowed))
    authenticator.start()
    socket.zap_domain = _ZAP_DOMAIN.encode()
    # Without this, libzmq admits every key whenever no authenticator is there to ask.
    socket.set(zmq.ZAP_ENFORCE_DOMAIN, 1)
    socket.curve_secretkey = keys.own.secret.encode()
    socket.curve_server = True
    return authenticator
