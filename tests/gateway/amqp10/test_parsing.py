"""The connection without sockets or a store: neither cuts nor the hot path change the result."""

import asyncio
import random
from types import SimpleNamespace

import pytest

from keepwhile.actors.host.settings import Settings
from keepwhile.actors.model.vocabulary import Code, Refused
from keepwhile.gateway.amqp10 import codec, sections
from keepwhile.gateway.amqp10 import composites as amqp
from keepwhile.gateway.amqp10.connection import Amqp10Connection
from keepwhile.gateway.amqp10.intake import Intake
from keepwhile.gateway.amqp10.values import Symbol
from keepwhile.gateway.core.unsettled import Unsettled
from tests.gateway.amqp10.wire import WIDE, data, greeting, parse_frame, sender, transfer

pytestmark = pytest.mark.interpreted


class Recorder:
    """Plays the core, its session and the transport, and records what they are given."""

    congested = False
    vhost = "/"
    name = "gateway"
    connections_max = 1
    settings = Settings()
    stores = SimpleNamespace(leased=True, links=())
    replica = SimpleNamespace(access_version=0, topic=lambda *_: None)
    routes = SimpleNamespace(check_exchange=lambda _name: None)
    clock = SimpleNamespace(now_ms=lambda: 0)

    def __init__(self):
        self.core = self.logins = self
        self.loop = asyncio.get_running_loop()
        self.spawn = self.loop.create_task
        self.connections = {}
        self.published = []
        self.written = []
        self.write = self.written.append

    def sasl_mechanisms(self, _peer):
        return ["PLAIN"]

    async def by_sasl(self, *_):
        return "guest"

    def open_session(self, *_):
        return self

    def publisher(self, _on_receipt):
        return self

    def publish(self, m, ids):
        facts = m.facts or [None] * len(m)
        rows = zip(ids, m.routes, m.properties, m.bodies, facts, strict=True)
        self.published += [(m.persistent, *row) for row in rows]

    def check_user_id(self, user):
        if user != "guest":
            raise Refused(Code.PRECONDITION_FAILED, "not this user")

    def nothing(self, *_):
        return None

    check_size = close = get_extra_info = set_write_buffer_limits = can_write_eof = nothing


async def outcome(*pieces):
    """What was published, by route, and what the client was told."""
    recorder = Recorder()
    connection = Amqp10Connection(recorder)
    connection.connection_made(recorder)
    for piece in pieces:
        connection.data_received(piece)
        while connection.busy and not connection.closed:
            await asyncio.sleep(0)
    assert not any(b"internal-error" in each for each in recorder.written)
    return sorted(recorder.published, key=lambda row: row[2]), recorder.written


def message(number, body=None, durable=True, to=None, key=None, note="plain"):
    parts = [amqp.encoded(amqp.Header(durable))]
    if key is not None:
        parts.append(b"\0Sr" + codec.encode({Symbol("x-key"): key}))
    parts.append(amqp.encoded(amqp.Properties(f"id-{number:04}", b"guest", to)))
    parts.append(b"\0St" + codec.encode({"number": 1000 + number, "note": note}))
    return b"".join([*parts, body or data(b"body %04d" % number)])


def text(string):
    return b"\0Sw" + codec.encode(string)


START = greeting() + amqp.frame(0, sender("/queues/q")) + amqp.frame(0, sender(None, 1))


def test_splitting_the_input_at_any_byte_changes_nothing():
    large = message(7, data(bytes(300)))
    stream = b"".join(
        (
            START,
            *(transfer(number, message(number)) for number in range(4)),
            b"\0\0\0\x08\2\0\0\0",
            transfer(4, message(4, text("é"), durable=False), settled=True),
            transfer(5, message(5, to="/exchanges/x/a", key="k1"), handle=1),
            transfer(6, message(6, to="/exchanges/x/b", key="k2"), handle=1),
            transfer(7, large[:100], more=True),
            amqp.frame(0, amqp.Transfer(0), large[100:]),
            transfer(8, b"no sections"),
            amqp.frame(0, amqp.Flow(0, WIDE, 10, WIDE, 0, 7, 0, echo=True)),
            amqp.frame(0, amqp.Detach(0, True)),
        )
    )

    async def check():
        published, written = whole = await outcome(stream)
        assert sorted(row[1] for row in published) == [-1, 0, 1, 2, 3, 5, 6, 7]
        echo, detach = (parse_frame(each)[0] for each in written[-2:])
        assert (echo.next_incoming_id, echo.delivery_count) == (10, 7)
        assert detach == amqp.Detach(0, True)
        # One frame of the hot path is cut everywhere, with whole frames on both sides.
        third = stream.index(transfer(2, message(2)))
        for cut in {
            *range(third, stream.index(transfer(3, message(3)))),
            *range(1, len(stream), 7),
        }:
            assert await outcome(stream[:cut], stream[cut:]) == whole, cut
        assert await outcome(*(stream[at : at + 1] for at in range(len(stream)))) == whole

    asyncio.run(check())


KINDS = {
    "equal sizes": lambda n: transfer(n, message(n)),
    "text": lambda n: transfer(n, message(n, text(f"é {n:04}")), settled=True),
    "varying sizes": lambda n: transfer(
        n, message(n, data(bytes(n * 7 % 400)), note="x" * (n % 3))
    ),
    "varying routes and keys": lambda n: transfer(
        n, message(n, to=f"/exchanges/x/{n % 7}", key=f"k{n:04}"), handle=1
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_hot_path_does_what_the_codec_would_even_with_damaged_frames(kind, monkeypatch):
    # Only frames of one size are taken in bulk, which needs a long run.
    count = 8 if kind.startswith("varying") else 30
    frames = [KINDS[kind](number) for number in range(300, 300 + count)]
    *before, victim, next_one, last = frames
    chance = random.Random(kind)
    streams = [b"".join(frames)]
    for at in range(min(len(victim), 125)):
        damaged = bytearray(victim)
        damaged[at] ^= chance.choice((0x80, 0x80, 0x01, 0x10))
        streams.append(b"".join([*before, damaged, next_one, last]))

    async def outcomes():
        return [await outcome(START, stream) for stream in streams]

    hot = asyncio.run(outcomes())
    monkeypatch.setattr(Intake, "read", lambda _self, _data, at: at)
    assert hot == asyncio.run(outcomes())
    assert len(hot[0][0]) == count
    assert any(len(published) < count for published, _ in hot)


@pytest.mark.parametrize("kind", KINDS)
def test_few_messages_need_the_codec(kind, monkeypatch):
    split, calls = sections.split, []
    monkeypatch.setattr(sections, "split", lambda whole: calls.append(1) or split(whole))
    published, _ = asyncio.run(outcome(START, b"".join(map(KINDS[kind], range(1000)))))
    assert len(published) == 1000
    assert len(calls) <= 15


@pytest.mark.parametrize("with_last", [False, True])
def test_runs_of_dispositions_settle_exactly_their_ids(with_last, monkeypatch):
    taken = []
    monkeypatch.setattr(Unsettled, "take", lambda _, low, end: taken.extend(range(low, end)) or [])
    ids = [number for number in range(700) if number % 97] + [900, 800, 801]
    frames = [
        amqp.frame(0, amqp.Disposition(True, n, n if with_last else None, True, amqp.Accepted()))
        for n in ids
    ]
    # Of the same size, but it settles nothing: its role is the sender's.
    frames.insert(500, frames[500].replace(b"\x41", b"\x42", 1))
    asyncio.run(outcome(START, b"".join(frames)))
    assert taken == ids


def test_a_move_closes_the_connection_with_a_redirect():
    async def last_words():
        recorder = Recorder()
        connection = Amqp10Connection(recorder)
        connection.connection_made(recorder)
        connection.data_received(START)
        while connection.busy:
            await asyncio.sleep(0)
        connection.close_with(Refused(Code.MOVED, "moved", location={"amqp": "green:5673"}))
        return parse_frame(recorder.written[-1])[0].error

    info = {"hostname": "vhost:/", "network-host": "green", "port": 5673}
    assert asyncio.run(last_words()) == ("amqp:connection:redirect", "moved", info)
