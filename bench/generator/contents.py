"""What the messages of a workload hold, whichever protocol carries them.

A workload has a list of contents. Message n is content n modulo their count, with its own number
in place of each `STAMP`. So no two messages are equal, and a consumer knows what each should be.
"""

import random
import string
from collections.abc import Callable, Mapping
from functools import cache
from typing import NamedTuple

STAMP_TEXT = "<message number>"  # As long as the 16 hexadecimal digits that replace it.
STAMP = STAMP_TEXT.encode()

# Primes, so that each publisher goes through all contents, however many publishers there are.
_COUNT, _COUNT_OF_LARGE = 1021, 31
_COUNT_OF_TASKS = 16381  # Too many layouts for a broker to gain by remembering them.
_SMALL_BYTES_MAX = 4096
_TASKS = ("mail.send", "billing.invoices.render", "orders.reserve_stock", "accounts.export_data")

HeaderValue = str | int | None | list[None]


class Content(NamedTuple):
    body: bytes  # It begins with the stamp.
    persistent: bool = True
    message_id: str | None = None
    correlation_id: str | None = None
    content_type: str | None = None
    content_encoding: str | None = None
    headers: Mapping[str, HeaderValue] = {}

    @property
    def stamps_in_properties(self) -> int:
        values = [self.message_id, self.correlation_id, *self.headers.values()]
        return sum(value.count(STAMP_TEXT) for value in values if isinstance(value, str))


def bare(smallest: int, largest: int, count: int = 0) -> list[Content]:
    """Random bodies without properties, as devices send them."""
    draw = random.Random(largest)
    count = count or (_COUNT if largest <= _SMALL_BYTES_MAX else _COUNT_OF_LARGE)
    sizes = (draw.randint(smallest, largest) for _ in range(count))
    return [Content(STAMP + draw.randbytes(size - len(STAMP))) for size in sizes]


def uniform(
    size: int,
    persistent: bool = True,
    headers: Callable[[int], Mapping[str, HeaderValue]] = lambda _index: {},
    count: int = 0,
) -> list[Content]:
    """Bodies of one size, each with a message id."""
    return [
        content._replace(persistent=persistent, message_id=STAMP_TEXT, headers=headers(index))
        for index, content in enumerate(bare(size, size, count))
    ]


@cache
def tasks() -> list[Content]:
    """Bodies of 100 to 1,000 bytes, with headers of varying lengths like those of Celery."""
    draw = random.Random(0)
    task_id = f"{STAMP_TEXT}-4c1e-9b7a5d3f08e2c6"

    def text(longest: int) -> str:
        return "".join(draw.choices(string.ascii_lowercase, k=draw.randint(2, longest)))

    def headers() -> dict[str, HeaderValue]:
        return {
            "lang": "py",
            "task": draw.choice(_TASKS),
            "id": task_id,
            "root_id": task_id,
            "eta": None,
            "retries": draw.choice([0, 0, 0, 1, 2]),
            "timelimit": [None, None],
            "argsrepr": text(80),
            "kwargsrepr": text(40),
            "origin": f"gen{draw.randrange(100, 30000)}@web-{draw.randrange(20)}",
        }

    return [
        Content(plain.body, True, None, task_id, "application/json", "utf-8", headers())
        for plain in bare(100, 1000, _COUNT_OF_TASKS)
    ]
