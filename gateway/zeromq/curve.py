"""The server's side of CurveZMQ (ZeroMQ RFC 26). All the cryptography is libsodium's."""

import hmac
import os

from nacl.bindings import (
    crypto_box_afternm,
    crypto_box_beforenm,
    crypto_box_keypair,
    crypto_box_open_afternm,
)
from nacl.exceptions import CryptoError

from keepwhile.actors.link.curve import ServerKeys, key_bytes, key_text
from keepwhile.actors.model.vocabulary import Code, Refused
from keepwhile.gateway.core.output import Output
from keepwhile.gateway.zeromq.errors import malformed
from keepwhile.gateway.zeromq.wire import COMMAND, METADATA, MORE, Mechanism, check_metadata, frame

_HELLO_BYTES = 200
_INITIATE_BYTES_MIN = 257
_MESSAGE_BYTES_MIN = 33
_COOKIE_BYTES = 96
_SEALED_MORE, _SEALED_COMMAND = 1, 2


def _agree(public: bytes, secret: bytes) -> bytes:
    try:
        return crypto_box_beforenm(public, secret)
    except CryptoError:
        raise Refused(Code.LOGIN_FAILED, "the client's CURVE key is not a usable key") from None


def _unbox(box: bytes, nonce: bytes, key: bytes, failure: str) -> bytes:
    try:
        return crypto_box_open_afternm(box, nonce, key)
    except CryptoError:
        raise Refused(Code.LOGIN_FAILED, failure) from None


class Curve(Mechanism):
    """One connection's keys and nonces. Nothing passes before the client has proved its key."""

    def __init__(self, keys: ServerKeys) -> None:
        self._keys = keys
        self._their_transient = self._transient_secret = self._cookie = self._session_key = b""
        self._our_nonce = 0
        self._their_nonce = -1

    def name(self) -> bytes:
        return b"CURVE"

    def shake(self, command: bytes, output: Output) -> bool:
        if not self._session_key:
            output.write(frame(self._welcome(command), COMMAND))
            return False
        client_key, metadata = self._initiate(command)
        if client_key not in self._keys.allowed:
            output.write(frame(b"\x05ERROR\x03400", COMMAND))
            raise Refused(Code.LOGIN_FAILED, f"the CURVE key {client_key} is not allowed")
        check_metadata(metadata)
        output.write(frame(b"\x05READY" + self._box(METADATA, b"CurveZMQREADY---"), COMMAND))
        return True

    def _welcome(self, hello: bytes) -> bytes:
        if len(hello) != _HELLO_BYTES or not hello.startswith(b"\x05HELLO\x01\x00"):
            raise malformed("expected the CURVE command HELLO")
        self._their_transient = hello[80:112]
        key = _agree(self._their_transient, key_bytes(self._keys.own.secret))
        nonce = b"CurveZMQHELLO---" + self._fresh(hello[112:120])
        _unbox(hello[120:], nonce, key, "the client has another server's CURVE key")
        transient_public, self._transient_secret = crypto_box_keypair()
        self._session_key = _agree(self._their_transient, self._transient_secret)
        # The RFC's cookie lets a server forget the handshake meanwhile. We keep it, so the cookie,
        # which is opaque to the client, only has to come back.
        self._cookie = os.urandom(_COOKIE_BYTES)
        nonce = os.urandom(16)
        box = crypto_box_afternm(transient_public + self._cookie, b"WELCOME-" + nonce, key)
        return b"\x07WELCOME" + nonce + box

    def _initiate(self, initiate: bytes) -> tuple[str, bytes]:
        """The client's permanent key, once it has proved that it holds it, and its metadata."""
        if len(initiate) < _INITIATE_BYTES_MIN or not initiate.startswith(b"\x08INITIATE"):
            raise malformed("expected the CURVE command INITIATE")
        failure = "the client did not prove that it holds its CURVE key"
        if not hmac.compare_digest(initiate[9:105], self._cookie):
            raise Refused(Code.LOGIN_FAILED, failure)
        nonce = b"CurveZMQINITIATE" + self._fresh(initiate[105:113])
        plain = _unbox(initiate[113:], nonce, self._session_key, failure)
        client_key = plain[:32]
        vouch_key = _agree(client_key, self._transient_secret)
        self._transient_secret = b""
        vouch = _unbox(plain[48:128], b"VOUCH---" + plain[32:48], vouch_key, failure)
        if not hmac.compare_digest(vouch, self._their_transient + key_bytes(self._keys.own.public)):
            raise Refused(Code.LOGIN_FAILED, failure)
        return key_text(client_key), plain[128:]

    def _fresh(self, nonce: bytes) -> bytes:
        number = int.from_bytes(nonce)
        if number <= self._their_nonce:
            raise malformed("a CURVE frame was replayed or reordered")
        self._their_nonce = number
        return nonce

    def _box(self, plain: bytes, prefix: bytes) -> bytes:
        self._our_nonce += 1
        nonce = self._our_nonce.to_bytes(8)
        return nonce + crypto_box_afternm(plain, prefix + nonce, self._session_key)

    def seal(self, body: bytes, flags: int) -> tuple[bytes, int]:
        plain = b"%c%b" % (_SEALED_COMMAND if flags & COMMAND else 0, body)
        return b"\x07MESSAGE" + self._box(plain, b"CurveZMQMESSAGES"), 0

    def open(self, body: memoryview, flags: int) -> tuple[memoryview, int]:
        if len(body) < _MESSAGE_BYTES_MIN or bytes(body[:8]) != b"\x07MESSAGE":
            raise malformed("expected an encrypted CURVE message")
        nonce = b"CurveZMQMESSAGEC" + self._fresh(bytes(body[8:16]))
        plain = _unbox(bytes(body[16:]), nonce, self._session_key, "a CURVE frame was altered")
        flags = MORE if plain[0] & _SEALED_MORE else 0
        return memoryview(plain)[1:], flags | (COMMAND if plain[0] & _SEALED_COMMAND else 0)
