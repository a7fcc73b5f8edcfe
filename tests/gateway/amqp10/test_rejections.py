"""What a publisher learns when a message is not taken."""

import pytest

from tests.gateway.amqp10.support import Delivery, Message, reactor, symbol, utils
from tests.harness.amqp091 import ready

FULL = {"x-max-length": 0, "x-overflow": "reject-publish"}


def refusal(sender, message=None):
    delivery = sender.send(message or Message("m"), error_states=[])
    assert delivery.remote_state == Delivery.REJECTED
    return delivery.remote.condition


def test_a_full_queue_is_named(client, channel):
    channel.queue_declare("a/é", arguments=FULL)
    error = refusal(client.create_sender("/queues/a%2F%C3%A9"))
    assert error.name == "amqp:resource-limit-exceeded"
    assert error.description == "queue 'a/é' exceeded maximum length"
    named = {"queue": "a/é", "reason": "maxlen"}
    assert error.info == named | {"rejections": [named]}
    for info in (error.info, error.info["rejections"][0]):
        assert {type(key) for key in info} == {symbol}
        assert (type(info["queue"]), type(info["reason"])) == (str, symbol)


def test_an_unavailable_queue_is_named(broker, vhost, client, queue):
    sender = client.create_sender(queue)
    broker.fence("q", vhost)
    error = refusal(sender)
    assert (error.name, error.description) == (
        "amqp:precondition-failed",
        "queue 'q' is unavailable",
    )
    assert (error.info["queue"], error.info["reason"]) == ("q", "unavailable")
    broker.unfence("q", vhost)
    assert sender.send(Message("m")).remote_state == Delivery.ACCEPTED


def test_every_refusing_queue_is_listed_and_the_others_keep_it(broker, vhost, client, channel):
    for name, arguments in (("full", FULL), ("fenced", {}), ("open", {})):
        channel.queue_declare(name, durable=True, arguments=arguments)
        channel.queue_bind(name, "amq.fanout")
    broker.fence("fenced", vhost)
    info = refusal(client.create_sender("/exchanges/amq.fanout")).info
    listed = [(each["queue"], each["reason"]) for each in info["rejections"]]
    assert sorted(listed) == [("fenced", "unavailable"), ("full", "maxlen")]
    assert (info["queue"], info["reason"]) == listed[0]
    assert ready(channel, "open") == 1
    broker.unfence("fenced", vhost)
    for name, reason in listed:
        counts = broker.http("GET", f"/api/topics/{vhost}/{name}/stats").json["rejections"]
        assert (counts[reason], sum(counts.values())) == (1, 1)


def test_the_list_is_cut_to_fit_a_small_frame(connect, channel):
    names = [f"{number}" * 100 for number in range(6)]
    for name in names:
        channel.queue_declare(name, arguments=FULL)
        channel.queue_bind(name, "amq.fanout")
    info = refusal(connect(max_frame_size=512).create_sender("/exchanges/amq.fanout")).info
    assert info["queue"] in names
    assert 0 < len(info["rejections"]) < 6


def test_each_message_of_a_mixed_batch_gets_its_own_answer(client, channel, queue):
    channel.queue_declare("two", arguments=FULL | {"x-max-length": 2})
    accepted, released = (Delivery.ACCEPTED, None), (Delivery.RELEASED, None)
    full = (Delivery.REJECTED, "amqp:resource-limit-exceeded")
    batch = [
        ("/queues/two", accepted),
        (queue, accepted),
        ("/queues/two", accepted),
        ("/queues/two", full),
        ("/queues/two", full),
        (queue, accepted),
        ("/queues/absent", released),
        ("/exchanges/amq.direct/unbound", released),
        ("/exchanges/absent", (Delivery.REJECTED, "amqp:not-found")),
        ("no address", (Delivery.REJECTED, "amqp:precondition-failed")),
        (None, (Delivery.REJECTED, "amqp:precondition-failed")),
        ("/queues/two", full),
        (queue, accepted),
    ]
    link = client.create_sender(None).link
    sent = [link.send(Message("m", address=address)) for address, _ in batch]
    client.wait(lambda: all(each.settled for each in sent))
    answers = [(d.remote_state, d.remote.condition and d.remote.condition.name) for d in sent]
    assert answers == [answer for _, answer in batch]
    assert (ready(channel, "two"), ready(channel)) == (2, 3)


def test_a_bad_message_costs_only_itself(client, queue):
    sender = client.create_sender(queue)
    assert refusal(sender, Message("m", user_id=b"other")).name == "amqp:unauthorized-access"
    assert sender.send(Message("m")).remote_state == Delivery.ACCEPTED


def test_a_property_of_ours_that_cannot_be_used_is_no_fault(client, queue):
    message = Message("m", properties={"x-delay": "soon"})
    assert client.create_sender(queue).send(message).remote_state == Delivery.ACCEPTED


def test_a_settled_message_with_a_bad_address_detaches_its_link(client):
    sender = client.create_sender(None, options=reactor.AtMostOnce())
    with pytest.raises(utils.LinkDetached, match="amqp:not-found") as detached:
        sender.link.send(Message("m", address="/exchanges/absent"), tag="mine")
        client.wait(lambda: False)
    assert detached.value.link.remote_condition.info == {"delivery-tag": b"mine"}
