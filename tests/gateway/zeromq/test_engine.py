"""The client's engine against a scripted broker, with an injected clock."""

import msgpack
import pytest

from keepwhile.actors.model import native
from keepwhile.client import Code, ConnectionLost, Refused
from keepwhile.client.engine import Call, Engine, State
from keepwhile.client.messages import Inbox

WELCOME = {
    "version": 1,
    "cluster": "blue",
    "credit_bytes": 3000,
    "message_bytes_max": 5000,
    "frame_bytes_max": 6000,
}
ATTACHED = {"subscription": "default", "position": 0, "active": True}
DECLARED = {"name": "q", "type": "classic", "created": True, "messages": 0, "consumers": 0}


class Script:
    def __init__(self):
        self.engine = Engine("tcp://blue:1", native.Hello(1, heartbeat_seconds=10), 60)
        self.now = 0.0
        self.connect()

    def connect(self):
        self.sent = []
        self.engine.opened(lambda frame: self.sent.append(msgpack.unpackb(frame)), self.now)
        self.ok(WELCOME)

    def tell(self, op, **fields):
        self.engine.receive(msgpack.packb({"op": op, **fields}), self.now)

    def ok(self, result, index=-1):
        self.tell("ok", re=self.sent[index]["n"], result=result)

    def ask(self, request, inbox=None):
        answers = []
        call = Call(request, answers.append, inbox=inbox)
        self.engine.submit(call)
        return call, answers

    def consume(self, attached=ATTACHED, **options):
        request = native.Consume(1, "q", **options)
        inbox = Inbox(1, request, self.engine.note_settled)
        self.ask(request, inbox)
        self.ok(attached)
        return inbox

    def lose(self):
        self.engine.lost(ConnectionLost("gone"), self.now)

    @property
    def ops(self):
        return [message["op"] for message in self.sent]


@pytest.fixture
def script():
    return Script()


def publish(body=b"x"):
    return native.Publish(["q"], [body])


def test_publishes_wait_for_credit_and_other_requests_do_not(script):
    for _ in range(4):
        script.ask(publish())
    script.ask(native.Purge("q"))
    assert script.ops == ["hello", "publish", "publish", "publish", "purge"]
    script.ok([], index=1)
    assert script.ops[5:] == ["publish"]
    assert [message["n"] for message in script.sent] == [1, 2, 3, 4, 5, 6]


def test_a_request_that_cannot_be_sent_fails_alone(script):
    _, too_large = script.ask(publish(bytes(7000)))
    _, unencodable = script.ask(native.DeclareQueue("q", arguments={"a": object()}))
    script.ask(native.Ping())
    assert too_large[0].code is Code.TOO_LARGE
    assert isinstance(unencodable[0], TypeError)
    assert script.sent[1:] == [{"op": "ping", "n": 2}]


def test_only_what_is_safe_to_repeat_is_sent_again(script):
    first, _ = script.ask(publish(b"1"))
    _, skipped = script.ask(native.Skip("q", "s", 1))
    script.lose()
    second, _ = script.ask(publish(b"2"))
    script.connect()
    assert [message.get("bodies") for message in script.sent] == [None, [b"1"], [b"2"]]
    assert (first.resent, second.resent) == (True, False)
    assert "outcome is unknown" in str(skipped[0])


def test_it_follows_a_move_with_its_queues_consumers_and_publishes(script):
    script.ask(native.DeclareQueue("q"))
    script.ok(DECLARED)
    script.consume()
    _, answers = script.ask(publish())
    moved = {"code": "moved", "text": "moved", "location": {"zmq": "tcp://green:2"}}
    script.tell("goodbye", error=moved)
    assert (script.engine.state, script.engine.address) == (State.DOWN, "tcp://green:2")
    script.connect()
    script.ok(DECLARED)
    script.ok(ATTACHED)
    script.ok([])
    assert script.ops == ["hello", "declare_queue", "consume", "publish"]
    assert answers == [[]]


@pytest.mark.parametrize(
    ("options", "start"),
    [
        ({}, "9s"),
        ({"start": "next"}, "9s"),
        ({"start": 7}, "9s"),
        ({"start": "first"}, "first"),
        ({"compacted": True}, None),
    ],
)
def test_a_reader_that_has_had_nothing_moves_to_when_it_attached(script, options, start):
    private = ATTACHED | {"subscription": None}
    script.now = 100
    script.consume(private, **options)
    script.now = 105
    script.lose()
    script.connect()
    script.ok(private)
    moved = {"code": "moved", "text": "moved", "location": {"zmq": "tcp://green:2"}}
    script.tell("goodbye", error=moved)
    script.engine.opened(lambda frame: script.sent.append(msgpack.unpackb(frame)), script.now)
    script.now = 108
    script.ok(WELCOME)
    assert (script.ops[-1], script.sent[-1].get("start")) == ("consume", start)


@pytest.mark.parametrize("code", ["moved", "malformed", "internal"])
def test_a_goodbye_that_reconnecting_cannot_mend_closes_it(script, code):
    _, answers = script.ask(publish())
    script.tell("goodbye", error={"code": code, "text": "no"})
    assert script.engine.state is State.CLOSED
    assert isinstance(answers[0], Refused) and answers[0].code == code


def test_it_waits_for_its_old_connection_to_let_an_exclusive_queue_go(script):
    script.ask(native.DeclareQueue("q", exclusive=True))
    script.ok(DECLARED)
    script.lose()
    script.connect()
    script.tell("error", re=2, error={"code": "locked", "text": "locked"})
    script.engine.tick(1)
    script.ok(DECLARED)
    assert script.ops == ["hello", "declare_queue", "declare_queue"]
    assert script.engine.state is State.UP


def test_it_pings_notices_silence_and_gives_up_in_the_end(script):
    inbox = script.consume()
    script.engine.tick(10)
    assert script.ops[-1] == "ping"
    script.engine.tick(31)
    assert script.engine.state is State.DOWN
    for script.now, state in ((90, State.DOWN), (92, State.CLOSED)):
        script.engine.opened(lambda frame: None, script.now)
        script.lose()
        assert script.engine.state is state
    assert isinstance(inbox.error, ConnectionLost)
