"""Salted password hashes: our own two, and RabbitMQ's and Mosquitto's for imported users."""

import base64
import hashlib
import hmac
import os
import re
import secrets

# People choose passwords that can be guessed, so each guess must be costly.
SCRYPT = "keepwhile_scrypt"
# Nobody can guess 192 random bits, however fast the hash is.
GENERATED = "keepwhile_generated"
# The hash is the whole of what follows the name in Mosquitto's password file.
MOSQUITTO = "mosquitto"

_GENERATED_BYTES = 24
_SALT_BYTES = 16
# Each has the name of its digest, and the length of the salt that comes before the password.
_SALTED = {
    GENERATED: ("sha256", _SALT_BYTES),
    "rabbit_password_hashing_sha256": ("sha256", 4),
    "rabbit_password_hashing_sha512": ("sha512", 4),
    "rabbit_password_hashing_md5": ("md5", 4),
}
ALGORITHMS = (SCRYPT, *_SALTED, MOSQUITTO)

# `$6$SALT$DIGEST` is SHA-512, and `$7$ITERATIONS$SALT$DIGEST` is PBKDF2 with it.
_MOSQUITTO_HASH = re.compile(r"\$(?:6|7\$([1-9][0-9]{0,5}))\$([^$]+)\$([^$]+)")
_QUICK_ITERATIONS_MAX = 200  # Mosquitto 2.0 takes 101.


def _scrypt(password: bytes, salt: bytes) -> bytes:
    return hashlib.scrypt(password, salt=salt, n=1 << 14, r=8, p=1, dklen=32)


def hash_password(password: str) -> str:
    """Slow on purpose (tens of milliseconds): keep it off an event loop."""
    salt = os.urandom(_SALT_BYTES)
    return base64.b64encode(salt + _scrypt(password.encode(), salt)).decode()


def generate() -> tuple[str, str]:
    """A random password that needs no quoting in a URL or a shell, and its `GENERATED` hash."""
    password, salt = secrets.token_hex(_GENERATED_BYTES), os.urandom(_SALT_BYTES)
    digest = hashlib.sha256(salt + password.encode()).digest()
    return password, base64.b64encode(salt + digest).decode()


def is_well_formed(password_hash: str, algorithm: str) -> bool:
    try:
        _read(password_hash, algorithm)
    except ValueError:
        return False
    return True


def is_slow(password_hash: str, algorithm: str) -> bool:
    """Whether `verify_password` takes too long for an event loop."""
    if algorithm == MOSQUITTO and (found := _MOSQUITTO_HASH.fullmatch(password_hash)):
        return int(found[1] or 0) > _QUICK_ITERATIONS_MAX
    return algorithm == SCRYPT and bool(password_hash)


def verify_password(password: bytes, password_hash: str, algorithm: str) -> bool:
    try:
        iterations, salt, stored = _read(password_hash, algorithm)
    except ValueError:
        return False
    if not stored:
        return False
    if algorithm == SCRYPT:
        digest = _scrypt(password, salt)
    elif iterations:
        digest = hashlib.pbkdf2_hmac("sha512", password, salt, iterations)
    elif algorithm == MOSQUITTO:
        digest = hashlib.sha512(password + salt).digest()
    elif algorithm in _SALTED:
        digest = hashlib.new(_SALTED[algorithm][0], salt + password).digest()
    else:
        return False
    return hmac.compare_digest(digest, stored)


def _read(password_hash: str, algorithm: str) -> tuple[int, bytes, bytes]:
    """Returns PBKDF2's iterations or 0, the salt and the digest. Raises ValueError."""
    if algorithm == MOSQUITTO and password_hash:
        if not (found := _MOSQUITTO_HASH.fullmatch(password_hash)):
            raise ValueError
        salt, digest = (base64.b64decode(found[part], validate=True) for part in (2, 3))
        return int(found[1] or 0), salt, digest
    stored = base64.b64decode(password_hash, validate=True)
    salt_bytes = _SALTED[algorithm][1] if algorithm in _SALTED else _SALT_BYTES
    return 0, stored[:salt_bytes], stored[salt_bytes:]
