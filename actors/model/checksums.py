"""A checksum in front of every stored record, as the engines' own pages have none."""

from zlib_ng.zlib_ng import crc32 as crc32


class Damaged(Exception):
    """Stored data is not what was written."""


def _checksum(value: bytes, place: bytes) -> bytes:
    return crc32(value, crc32(place)).to_bytes(4, "little")


def seal(value: bytes, place: bytes = b"") -> bytes:
    """The checksum also covers `place`, so that a sound value under a damaged key fails it."""
    return _checksum(value, place) + value


def unseal(sealed: bytes, what: str, place: bytes = b"") -> bytes:
    if not isinstance(sealed, bytes) or _checksum(value := sealed[4:], place) != sealed[:4]:
        raise Damaged(f"{what} fails its checksum")
    return value
