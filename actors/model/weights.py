"""Roughly the memory that messages take, which is what byte credit and caches count."""

# Compiled by mypyc.

from typing import Final

_BYTES_PER_MESSAGE: Final = 32


def weigh(
    routes: list[bytes], properties: list[bytes], bodies: list[bytes], first: int, end: int
) -> int:
    """The weight of the messages from `first` up to `end` in these columns."""
    weight = _BYTES_PER_MESSAGE * (end - first)
    for index in range(first, end):
        weight += len(routes[index]) + len(properties[index]) + len(bodies[index])
    return weight
