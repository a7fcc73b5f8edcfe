"""The benchmark's figures count only if its generator notices every wrong delivery."""

import socket
from contextlib import closing

import pytest
from pamqp import body, commands, frame, header

from bench import publish
from bench.errors import VerificationError
from bench.generator.amqp091 import Amqp091Consumer, publish_template
from bench.generator.flow import Flow
from bench.generator.link import Link
from bench.generator.messages import Bodies, Ledger, stamp
from bench.generator.template import STAMP, word
from bench.results import Figure, RowResult, SideResult
from bench.rows.catalogue import ROWS

BODIES = Bodies(100)
COUNT = 200


def delivery(number, tag, content=None, message_id=None, headers=None):
    content = content or BODIES.one(number)
    properties = commands.Basic.Properties(
        message_id=message_id or stamp(number).decode(), headers=headers
    )
    frames = [
        commands.Basic.Deliver("c0", tag, False, "", "queue"),
        header.ContentHeader(0, len(content), properties),
        body.ContentBody(content),
    ]
    return b"".join(frame.marshal(part, 1) for part in frames)


def deliveries(numbers):
    return [delivery(number, tag) for tag, number in enumerate(numbers, 1)]


def acks(count):
    return b"".join(frame.marshal(commands.Basic.Ack(tag + 1), 1) for tag in range(count))


@pytest.fixture
def wire():
    """A generator's link, and the broker's end of it."""
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        closing(Link(server.getsockname()[1])) as link,
        server.accept()[0] as broker_end,
    ):
        broker_end.settimeout(10)
        yield link, broker_end


def consume(link, frames, read_bytes, ledger=None):
    consumer = Amqp091Consumer(link, ledger or Ledger(BODIES))
    data = b"".join(frames)
    for start in range(0, len(data), read_bytes):
        link.unread += data[start : start + read_bytes]
        consumer.digest()
    return consumer


# Small reads go through the parser, and large ones through the whole-buffer comparison.
read_sizes = pytest.mark.parametrize("read_bytes", [61, 5000, 1 << 20])


@read_sizes
def test_each_correct_delivery_gets_an_ack_of_its_own(wire, read_bytes):
    link, broker_end = wire
    frames = deliveries(range(COUNT))
    frames[70] = delivery(70, 71, headers={"x-added": "by the broker"})
    frames.insert(120, frame.marshal(frame.heartbeat.Heartbeat(), 0))
    assert consume(link, frames, read_bytes).ledger.received == COUNT
    link.socket.shutdown(socket.SHUT_WR)
    with broker_end.makefile("rb") as sent:
        assert sent.read() == acks(COUNT)


@read_sizes
@pytest.mark.parametrize(
    ("numbers", "complaint"),
    [
        ([*range(90), *range(91, COUNT)], "lost or out of order: 91 arrived in place of 90"),
        ([*range(91), *range(90, COUNT)], "duplicated: message 90"),
        ([*range(90), 89, *range(91, COUNT)], "duplicated: message 89"),
        ([*range(90), 91, 90, *range(92, COUNT)], "out of order: 91 arrived in place of 90"),
    ],
)
def test_loss_duplication_and_reordering_are_caught(wire, read_bytes, numbers, complaint):
    with pytest.raises(VerificationError, match=complaint):
        consume(wire[0], deliveries(numbers), read_bytes)


def test_a_change_to_any_byte_of_a_body_is_caught(wire):
    frames = deliveries(range(40))
    for position in range(BODIES.size):
        changed = bytearray(BODIES.one(30))
        changed[position] ^= 1
        frames[30] = delivery(30, 31, content=bytes(changed))
        with pytest.raises(VerificationError, match="corrupt"):
            wire[0].unread = bytearray()
            consume(wire[0], frames, 1 << 20)


@read_sizes
def test_a_changed_message_id_is_caught(wire, read_bytes):
    frames = deliveries(range(COUNT))
    frames[90] = delivery(90, 91, message_id=stamp(89).decode())
    with pytest.raises(VerificationError, match="properties of message 90"):
        consume(wire[0], frames, read_bytes)


def test_a_message_for_another_queue_is_caught(wire):
    with pytest.raises(VerificationError, match="misrouted: message 5"):
        consume(wire[0], deliveries([0, 2, 4, 5]), 1 << 20, Ledger(BODIES, [0], stride=2))


def test_loss_of_the_last_messages_is_caught(wire):
    link, _ = wire
    consumer = consume(link, [], 1)
    link.unread += b"".join(deliveries(range(COUNT - 2)))
    with (
        Flow([], [consumer], patience_seconds=0.01) as flow,
        pytest.raises(VerificationError, match="lost: 2 of 200"),
    ):
        flow.await_deliveries(COUNT)


def test_publishes_are_distinct_and_a_stock_decoder_reads_them():
    template = publish_template(BODIES, "orders", [b"eu.", word(7)], headers={"trace": STAMP})
    data, decoded = bytes(template.render(0, COUNT)), []
    assert data == b"".join(map(template.one, range(COUNT)))
    while data:
        size, _, part = frame.unmarshal(data)
        decoded.append(part)
        data = data[size:]
    assert [method.routing_key for method in decoded[:6:3]] == ["eu.000000", "eu.000001"]
    assert {part.properties.delivery_mode for part in decoded[1::3]} == {2}
    assert len({part.properties.message_id for part in decoded[1::3]}) == COUNT
    assert len({part.value[16:] for part in decoded[2::3]}) == COUNT


def test_the_page_shows_met_missed_and_failed_rows(tmp_path, monkeypatch):
    def side(**figures):
        return SideResult("Some 1.0", 3, {k: Figure(v, v, v) for k, v in figures.items()})

    def row(ours, **peers):
        sides = {f"RabbitMQ {kind}": result for kind, result in peers.items()}
        return RowResult("a machine", 2, {"Keepwhile": ours, **sides})

    results = {
        "100b": row(side(rate=200_000), classic=side(rate=20_000), quorum=side(rate=25_000)),
        "latency": row(side(median=800), quorum=side(median=400)),
        "1kb": row(SideResult(error="lost: 1 of 9"), classic=side(rate=17_000)),
    }
    page = tmp_path / "performance.md"
    page.write_text(publish.PAGE.read_text())
    monkeypatch.setattr(publish, "PAGE", page)
    monkeypatch.setattr(publish, "CHART", tmp_path / "performance.svg")
    publish.write_page(ROWS, results)
    text = page.read_text()
    assert "| 200,000/s | RabbitMQ classic | 20,000/s | 10x | 10x | met |" in text
    assert "| 200,000/s | RabbitMQ quorum | 25,000/s | 8x | 10x | **missed** |" in text
    assert "| 800 us | RabbitMQ quorum | 400 us | 0.5x | 1x | **missed** |" in text
    assert "| **failed** | RabbitMQ classic | 17,000/s |" in text
    assert "failed: `lost: 1 of 9`" in text
    assert publish.CHART.read_text().count(" · RabbitMQ") == 3
