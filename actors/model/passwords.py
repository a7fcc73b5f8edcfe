"""Salted password hashes: scrypt for our own, and RabbitMQ's for imported users."""

import base64
import binascii
import hashlib
import hmac
import os

SCRYPT = "keepwhile_scrypt"
_SCRYPT_SALT_BYTES = 16
_RABBITMQ_SALT_BYTES = 4
_RABBITMQ_DIGESTS = {
    "rabbit_password_hashing_sha256": "sha256",
    "rabbit_password_hashing_sha512": "sha512",
    "rabbit_password_hashing_md5": "md5",
}
ALGORITHMS = (SCRYPT, *_RABBITMQ_DIGESTS)


def _scrypt(password: bytes, salt: bytes) -> bytes:
    return hashlib.scrypt(password, salt=salt, n=1 << 14, r=8, p=1, dklen=32)


def hash_password(password: str) -> str:
    """Slow on purpose (tens of milliseconds): keep it off an event loop."""
    salt = os.urandom(_SCRYPT_SALT_BYTES)
    return base64.b64encode(salt + _scrypt(password.encode(), salt)).decode()


def verify_password(password: bytes, password_hash: str, algorithm: str) -> bool:
    try:
        stored = base64.b64decode(password_hash, validate=True)
    except (binascii.Error, ValueError):
        return False
    if algorithm == SCRYPT:
        salt = stored[:_SCRYPT_SALT_BYTES]
        digest = _scrypt(password, salt)
    elif algorithm in _RABBITMQ_DIGESTS:
        salt = stored[:_RABBITMQ_SALT_BYTES]
        digest = hashlib.new(_RABBITMQ_DIGESTS[algorithm], salt + password).digest()
    else:
        return False
    return hmac.compare_digest(salt + digest, stored)
