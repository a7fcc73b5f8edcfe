"""Framing, negotiation, errors and limits, on a bare socket."""

import random

import pytest

from tests.harness.stomp import Bare, connect_frame, frame


def send(body=b"", destination="/queue/q", **headers):
    return frame("SEND", {"destination": destination, **headers}, body)


SUBSCRIBE = frame("SUBSCRIBE", {"id": "0", "destination": "/queue/q"})
DISCONNECT = frame("DISCONNECT", {"receipt": "bye"})


@pytest.mark.parametrize(
    ("offered", "chosen"), [("1.0", "1.0"), ("1.0,1.1", "1.1"), ("1.2, 1.1,2.0", "1.2")]
)
def test_the_highest_common_version_is_chosen(bare, offered, chosen):
    assert bare(offered).connected.headers["version"] == chosen


@pytest.mark.parametrize("headers", [{}, {"host": "localhost"}, {"host": "127.0.0.1"}])
def test_a_bare_connect_gets_the_default_vhost(bare, headers):
    client = bare(login=False)
    client.write(frame("CONNECT", headers))
    assert client.read().headers["version"] == "1.0"


@pytest.mark.parametrize(
    ("first", "says"),
    [
        (connect_frame(version="2.0"), "versions are 1.0, 1.1, 1.2"),
        (connect_frame(passcode="wrong"), "login refused"),
        (connect_frame("absent"), "vhost 'absent' not found"),
        (connect_frame(**{"heart-beat": "5"}), "heart-beat"),
        (send(), "first frame must be CONNECT"),
        (b"CONNECT\ncontent-length:999999999\n\n", "too large"),
        (b"CONNECT\n\n" + b"x" * 140_000, "too large"),
        (b"\n" * 300_000, "before login"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_login_is_explained(bare, first, says):
    client = bare(login=False)
    client.write(first)
    assert says in client.error().headers["message"]


@pytest.mark.parametrize(
    ("bad", "says"),
    [
        (frame("FETCH"), "unknown command 'FETCH'"),
        (connect_frame(), "already connected"),
        (frame("SEND"), "'destination' header"),
        (send(destination="/nowhere/q"), "not a valid destination"),
        (send(destination="/topic/a/b"), "%2F"),
        (send(destination="/temp-queue/q"), "only in a reply-to"),
        (send(destination="/queue/" + "q" * 256), "exceeds 255 bytes"),
        (send(destination="/exchange/absent/k"), "no exchange 'absent'"),
        (send(priority="high"), "'priority' must be a whole number"),
        (send(expiration="-1"), "'expiration' must be a whole number"),
        (send(persistent="yes"), "'persistent' must be true or false"),
        (send(transaction="t"), "no transaction 't'"),
        (send(**{"user-id": "admin"}), "authenticated user was 'guest'"),
        (send(destination="/queue/new", **{"x-max-length": "many"}), "x-max-length"),
        (send(a="\\t"), "undefined escape"),
        (send(b"long", **{"content-length": 2}), "no NUL follows"),
        (send(**{"content-length": -1}), "'content-length' must be a whole number"),
        (send(**{"content-length": 2**30}), "larger than configured max size"),
        (send(**{f"h{number}": "" for number in range(1000)}), "more than 1000 headers"),
        (send(a="x" * 140_000), "headers exceed"),
        (b"SEND\ndestination:/queue/q\na:\xff\n\n\0", "not valid UTF-8"),
        (b"SEND\ndestination:/queue/q\nno colon\n\n\0", "not of the form"),
        (b"SEND\ndestination:/queue/q\0", "before the blank line"),
        (frame("SUBSCRIBE", {"destination": "/amq/queue/absent"}), "no queue 'absent'"),
        (frame("SUBSCRIBE", {"destination": "q", "ack": "never"}), "'ack' must be one of"),
        (frame("SUBSCRIBE", {"destination": "q", "id": "x" * 1025}), "id exceeds"),
        (frame("SUBSCRIBE", {"destination": "/topic/t", "durable": "true"}), "'id' header"),
        (frame("SUBSCRIBE", {"destination": "other"}) * 2, "'other' already"),
        (frame("UNSUBSCRIBE", {"id": "0"}), "no subscription '0'"),
        (frame("ACK", {"id": "abc-1"}), "no message with that id"),
        (frame("NACK", {"id": "x"}), "no message with that id"),
        (frame("BEGIN", {"transaction": "t"}) * 2, "has begun already"),
        (b"".join(frame("BEGIN", {"transaction": n}) for n in range(1001)), "open transactions"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_frame_is_explained_after_the_answers_to_earlier_ones(bare, bad, says):
    client = bare()
    client.write(send(receipt="1"), send(receipt="2"), bad, send(receipt="3"))
    *receipts, error = client.rest()
    assert [receipt.headers["receipt-id"] for receipt in receipts] == ["1", "2"]
    assert error.command == "ERROR"
    assert says in error.headers["message"]


def test_a_body_without_a_length_has_the_same_limit(strict_broker):
    broker = strict_broker
    with Bare(broker) as silent, Bare(broker, "/") as whole, Bare(broker, "/") as endless:
        whole.write(send(b"x" * 1000, receipt="1"), send(b"x" * 1000), send(b"x" * 1001))
        assert [each.command for each in whole.rest()] == ["RECEIPT", "ERROR"]
        endless.write(send(b"x" * 1001)[:-1])
        assert endless.error().headers["x-code"] == "too_large"
        assert b"no login within" in silent.error().body


@pytest.mark.parametrize("length", [{}, {"content-length": 5_000_000}])
def test_a_large_message(bare, length):
    body = random.Random(1).randbytes(5_000_000).replace(b"\0", b"\0" if length else b"x")
    client = bare()
    client.write(SUBSCRIBE, send(body, **length))
    assert client.read().body == body


def test_crlf_repeated_headers_and_forged_ones(bare):
    client = bare()
    client.write(
        SUBSCRIBE.replace(b"\n", b"\r\n") + b"\r\n\n",
        b"SEND\r\ndestination:/queue/q\r\ndestination:/queue/other\r\na:1\r\na:2\r\nb: x \r\n",
        b"ack:forged\r\nsubscription:forged\r\nmessage-id:m\r\n\r\nbody\r\n\0",
    )
    _, headers, body = client.read()
    assert (headers["a"], headers["b"], body) == ("1", " x ", b"body\r\n")
    assert (headers["subscription"], headers["amqp-message-id"]) == ("0", "m")
    assert "ack" not in headers


@pytest.mark.parametrize(
    ("sender", "sent", "receiver", "received"),
    [
        ("1.0", "a:b\\n", "1.2", "a\\cb\\\\n"),
        ("1.0", "a:b\\n", "1.0", "a:b\\n"),
        ("1.2", "a\\cb\\\\", "1.0", "a:b\\"),
        ("1.2", "a\\nforged\\cb", "1.0", "a\\nforged:b"),
        ("1.2", "a\\rb", "1.1", "a\rb"),
        ("1.1", "a\rb", "1.2", "a\\rb"),
    ],
)
def test_each_version_gets_its_own_escapes(bare, sender, sent, receiver, received):
    consumer = bare(receiver)
    consumer.write(SUBSCRIBE)
    bare(sender).write(send(header=sent))
    assert consumer.read().headers["header"] == received


def test_pipelined_frames_keep_their_order_and_their_receipts(bare):
    chance = random.Random(7)
    variants = [{}, {}, {"persistent": "true"}, {"priority": "0"}, {"a": "b\\c"}, {"a": "ü"}]
    numbers = [str(number) for number in range(3000)]
    publisher, consumer = bare(), bare()
    publisher.write(*(send(n.encode(), receipt=n, **chance.choice(variants)) for n in numbers))
    publisher.write(DISCONNECT)
    assert [each.headers["receipt-id"] for each in publisher.rest()] == [*numbers, "bye"]

    consumer.write(frame("SUBSCRIBE", {"id": 0, "destination": "q", "ack": "client-individual"}))
    messages = [consumer.read() for _ in numbers]
    assert [message.body.decode() for message in messages] == numbers
    kept = {5, 1500, 2999}
    acks = [frame("ACK", {"id": m.headers["ack"]}) for n, m in enumerate(messages) if n not in kept]
    consumer.write(*acks[:1000], *chance.sample(acks[1000:], len(acks) - 1000), DISCONNECT)
    consumer.rest()
    last = bare()
    last.write(SUBSCRIBE, send(b"-1"))
    assert {int(last.read().body) for _ in range(4)} == {*kept, -1}


def test_a_client_may_send_and_hang_up_without_waiting(broker, vhost, bare):
    with Bare(broker) as hasty:
        hasty.write(connect_frame(vhost), send(b"a"), send(b"b"))
    consumer = bare()
    consumer.write(SUBSCRIBE)
    assert [consumer.read().body, consumer.read().body] == [b"a", b"b"]


def test_a_rejection_in_a_run_follows_the_receipts_before_it(bare):
    limits = {"x-max-length": 3, "x-overflow": "reject-publish"}
    client = bare()
    client.write(*(send(receipt=number, **limits) for number in range(6)))
    answers = [(each.command, each.headers["receipt-id"]) for each in client.rest()]
    assert answers == [("RECEIPT", "0"), ("RECEIPT", "1"), ("RECEIPT", "2"), ("ERROR", "3")]


def test_a_rejection_is_reported_even_without_a_receipt(bare):
    client = bare()
    client.write(send(**{"x-max-length": 0, "x-overflow": "reject-publish"}))
    error = client.error()
    assert error.headers["x-reason"] == "maxlen"
    assert "receipt-id" not in error.headers


def test_an_ack_may_echo_the_content_length_of_its_message(bare):
    client = bare()
    client.write(frame("SUBSCRIBE", {"id": 0, "destination": "q", "ack": "client"}), send(b"hello"))
    headers = client.read().headers
    assert headers["content-length"] == "5"
    client.write(frame("ACK", headers | {"id": headers["ack"], "receipt": "ack"}), DISCONNECT)
    assert [each.headers["receipt-id"] for each in client.rest()] == ["ack", "bye"]
    other = bare()
    other.write(SUBSCRIBE, send(b"next"))
    assert other.read().body == b"next"


def test_stray_nuls_between_frames_are_ignored(bare):
    client = bare()
    client.write(b"\0", send(receipt=1), b"\0\n\0\r\n", send(receipt=2), b"\0", DISCONNECT)
    assert [each.headers["receipt-id"] for each in client.rest()] == ["1", "2", "bye"]


def test_the_receipts_of_acks_and_sends_keep_their_order(bare):
    client = bare()
    subscribe = frame("SUBSCRIBE", {"id": 0, "destination": "q", "ack": "client-individual"})
    client.write(subscribe, send(), send(), send())
    acks = [frame("ACK", {"id": client.read().headers["ack"], "receipt": n}) for n in "124"]
    client.write(*acks[:2], send(destination="/topic/t", receipt=3), acks[2], frame("FETCH"))
    assert [each.headers.get("receipt-id") for each in client.rest()] == [*"1234", None]


def test_an_error_blames_only_a_frame_whose_head_was_read(bare):
    client = bare()
    client.write(send(receipt=1), b"\xff\n")
    assert [each.headers.get("receipt-id") for each in client.rest()] == ["1", None]


def test_the_server_is_rabbitmq_only_on_request(bare, strict_broker):
    assert bare().connected.headers["server"].startswith("Keepwhile/")
    with Bare(strict_broker, "/") as client:
        assert client.connected.headers["server"] == "RabbitMQ/4.3.0"


LOGIN = connect_frame()


# RabbitMQ 4.2.5 answers these frames with these phrases.
@pytest.mark.parametrize(
    ("frames", "phrase", "sentence"),
    [
        (connect_frame(version="2.0"), "Version mismatch", "versions are 1.0"),
        (connect_frame(passcode="wrong"), "Bad CONNECT", "login refused"),
        (connect_frame("absent"), "Bad CONNECT", "vhost 'absent' not found"),
        (send(), "Illegal command", "first frame must be"),
        (LOGIN + frame("FETCH"), "Bad command", "unknown command"),
        (LOGIN + frame("SEND"), "Missing destination", "'destination' header"),
        (LOGIN + send(destination="/nowhere/q"), "Unknown destination", "not a valid"),
        (LOGIN + send(destination="/topic/a/b"), "Invalid destination", "%2F"),
        (LOGIN + send(destination="/exchange/absent/k"), "not_found", "NOT_FOUND - no exchange"),
        (LOGIN + send(**{"user-id": "admin"}), "precondition_failed", "authenticated user"),
        (LOGIN + frame("SUBSCRIBE", {"destination": "/queue/amq.x"}), "access_refused", "amq."),
        (LOGIN + SUBSCRIBE * 2, "Duplicated subscription identifier", "'0' already"),
        (LOGIN + frame("UNSUBSCRIBE", {"id": 0}), "No subscription found", "subscription '0'"),
        (LOGIN + frame("UNSUBSCRIBE"), "Missing destination or id", "'id' header"),
        (LOGIN + frame("ACK"), "Missing header", "'id' header"),
        (LOGIN + frame("ACK", {"id": "abc-1"}), "Invalid header", "no message with that id"),
        (LOGIN + frame("BEGIN"), "Missing transaction", "'transaction' header"),
        (LOGIN + frame("COMMIT", {"transaction": "t"}), "Bad transaction", "no transaction 't'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_as_rabbitmq_an_error_has_its_phrase_and_our_sentence(
    strict_broker, frames, phrase, sentence
):
    with Bare(strict_broker) as client:
        client.write(frames)
        _, headers, body = client.error()
    assert (headers["message"], headers["version"]) == (phrase, "1.0,1.1,1.2")
    assert sentence in body.decode()


def test_heart_beats_go_both_ways(bare):
    silent, beating = (bare(**{"heart-beat": "1,1"}) for _ in range(2))
    assert silent.connected.headers["heart-beat"] == "1000,1000"
    beats = 0
    while silent.file.peek(1)[:1] == b"\n":
        beats += len(silent.file.read(1))
        beating.write(b"\n")
    assert beats
    assert "missed heartbeats" in silent.error().headers["message"]
    beating.write(DISCONNECT)
    assert beating.read().command == "RECEIPT"
