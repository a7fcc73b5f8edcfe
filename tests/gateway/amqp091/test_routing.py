import pika
import pytest

from tests.harness.amqp091 import declare, drain, ready, refused, send, take


def bound(channel, exchange, queue, key="", arguments=None):
    declare(channel, queue)
    channel.queue_bind(queue, exchange, key, arguments)


def test_topic_patterns(channel):
    keys = ["", "a", "a.b", "a.b.c", "a..c", "b.c"]
    expected = {
        "#": keys,
        "*": ["a"],
        "a.#": ["a", "a.b", "a.b.c", "a..c"],
        "a.*.c": ["a.b.c", "a..c"],
        "#.c": ["a.b.c", "a..c", "b.c"],
        "#.#.b.#": ["a.b", "a.b.c", "b.c"],
    }
    for pattern in expected:
        bound(channel, "amq.topic", pattern, pattern)
    for key in keys:
        send(channel, key, key, exchange="amq.topic")
    assert {pattern: drain(channel, pattern) for pattern in expected} == expected


def test_a_pattern_of_many_hashes_is_not_exponential(channel):
    bound(channel, "amq.topic", "q", "#.a." * 40 + "z")
    send(channel, "a." * 100 + "y", "no", exchange="amq.topic")
    send(channel, "a." * 100 + "z", "yes", exchange="amq.topic")
    assert drain(channel) == ["yes"]


def test_headers_exchange(channel):
    for match in ("all", "any"):
        bound(channel, "amq.headers", match, arguments={"x-match": match, "a": 1, "b": "two"})
    for body, headers in {"both": {"a": 1, "b": "two"}, "one": {"a": 1}, "none": {"a": 2}}.items():
        send(channel, "", body, exchange="amq.headers", headers=headers)
    assert (drain(channel, "all"), drain(channel, "any")) == (["both"], ["both", "one"])


def test_consistent_hash_keeps_a_key_on_one_queue(channel):
    channel.exchange_declare("hash", "x-consistent-hash")
    for queue in "ab":
        bound(channel, "hash", queue, "10")
    keys = [str(number) for number in range(20)]
    for key in keys * 2:
        send(channel, key, key, exchange="hash", delivery_mode=1)
    first, second = drain(channel, "a"), drain(channel, "b")
    assert first and second and not set(first) & set(second)
    assert sorted(first + second) == sorted(keys * 2)


def test_exchanges_bound_in_a_cycle_deliver_once(channel):
    channel.exchange_declare("outer", "fanout")
    channel.exchange_declare("inner", "fanout", internal=True)
    channel.exchange_bind("inner", "outer")
    channel.exchange_bind("outer", "inner")
    bound(channel, "inner", "q")
    send(channel, "", "through", exchange="outer")
    channel.exchange_unbind("inner", "outer")
    send(channel, "", "cut off", exchange="outer")
    assert drain(channel) == ["through"]
    with refused(403, "internal exchange 'inner'"):
        send(channel, "", "direct", exchange="inner")


def test_alternate_exchange_satisfies_mandatory(channel):
    channel.exchange_declare("main", arguments={"alternate-exchange": "spare"})
    with pytest.raises(pika.exceptions.UnroutableError):
        send(channel, "key", "early", exchange="main", mandatory=True)
    channel.exchange_declare("spare", "fanout")
    bound(channel, "spare", "q")
    send(channel, "key", "caught", exchange="main", mandatory=True)
    method, _, body = take(channel)
    assert (method.exchange, method.routing_key, body) == ("main", "key", b"caught")


def test_cc_and_bcc_add_keys_and_bcc_is_hidden(channel):
    for queue in "abc":
        declare(channel, queue)
    send(channel, "a", "x", headers={"CC": ["b", "a"], "BCC": ["c"], "other": 1})
    assert [ready(channel, queue) for queue in "abc"] == [1, 1, 1]
    assert take(channel, "c")[1].headers == {"CC": ["b", "a"], "other": 1}


@pytest.mark.parametrize(
    "headers",
    [
        {"x-producer": "billing"},
        {"x-sequence": 1},
        {"x-producer": "billing", "x-sequence": "first"},
        {"x-producer": "billing", "x-sequence": -1},
        {"x-producer": "billing", "x-sequence": str(2**63)},
        {"x-producer": "p" * 256, "x-sequence": 1},
        {"x-producer": ["billing"], "x-sequence": 1},
        {"x-key": {"a": 1}},
        {"x-key": "k" * 1025},
        {"x-delay": "soon"},
        {"x-cc": "someone@example.org"},
        {"x-cc": ["k" * 256]},
    ],
    ids=lambda headers: repr(headers)[:60],
)
def test_a_header_of_ours_that_cannot_be_used_is_just_a_header(channel, headers):
    declare(channel)
    send(channel, "q", "a", "b", headers=headers)
    assert [take(channel)[1].headers for _ in range(2)] == [headers, headers]


def test_an_auto_delete_exchange_goes_with_its_last_binding(channel):
    channel.exchange_declare("x", auto_delete=True)
    bound(channel, "x", "q", "key")
    channel.queue_delete("q")
    with refused(404, "no exchange 'x'"):
        channel.exchange_declare("x", passive=True)


def test_empty_names_mean_the_last_declared_queue(channel):
    declare(channel)
    channel.queue_bind("", "amq.direct", "")
    send(channel, "q", "a", "b", "c", exchange="amq.direct")
    assert channel.basic_get("", auto_ack=True)[2] == b"a"
    assert channel.queue_purge("").method.message_count == 2
    channel.queue_delete("")
    with refused(404, "no queue 'q'"):
        ready(channel)
    with refused(404, "no previously declared queue"):
        channel.connection.channel().basic_get("")


def test_vhosts_are_apart(broker, vhost, connect, channel):
    declare(channel, vhost)
    with refused(404):
        ready(connect(broker.amqp_url).channel(), vhost)
