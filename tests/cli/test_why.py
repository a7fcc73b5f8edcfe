"""`keepwhile why` finds a message by the id that it shows, whichever protocol sent it."""

import uuid

import pika
import pytest

from tests.harness.stomp import Bare, frame


def ids(events):
    return [message["message_id"] for event in events for message in event["messages"]]


def assert_each_is_found(cli, count):
    shown = ids(cli.json("why"))
    assert len(shown) == count
    for message_id in shown:
        assert ids(cli.json("why", message_id)) == [message_id]


def test_stomp_ids_with_escapes_are_found(cli, broker, vhost):
    with Bare(broker, vhost) as client:
        for escaped in (rb"urn\corder\c1", rb"back\\slash\nand line", b"plain"):
            client.write(b"SEND\ndestination:/topic/none\nmessage-id:%b\n\n\0" % escaped)
        client.write(frame("DISCONNECT", {"receipt": "done"}))
        assert client.read().command == "RECEIPT"
    assert_each_is_found(cli, 3)
    assert ids(cli.json("why urn:order:1")) == ["urn:order:1"]


@pytest.mark.filterwarnings("ignore:BlockingConnection is deprecated")
def test_amqp_1_0_ids_of_every_type_are_found(cli, broker, vhost):
    proton, utils = pytest.importorskip("proton"), pytest.importorskip("proton.utils")
    identifier = uuid.UUID(int=0xABCDEF << 100)
    sent = [identifier, *map(proton.ulong, (0, 7, 424242)), b"\xff\x00", "text"]
    address = f"amqp://{broker.host}:{broker.amqp_port}"
    connection = utils.BlockingConnection(address, virtual_host=f"vhost:{vhost}")
    sender = connection.create_sender("/exchanges/amq.topic/none")
    for message_id in sent:
        sender.send(proton.Message(id=message_id), error_states=[])
    connection.close()
    assert_each_is_found(cli, len(sent))
    assert ids(cli.json("why", str(identifier).upper())) == [identifier.urn]


def test_a_fate_is_found_in_any_case_and_behind_many_others(cli, api):
    api.declare("full", max_length=0, overflow="reject-publish")
    api.declare("q")
    api.publish("q", "x")
    cli("topics purge q")
    parameters = pika.URLParameters(api.broker.amqp_url_for(api.vhost))
    with pika.BlockingConnection(parameters) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        for _ in range(1001):
            with pytest.raises(pika.exceptions.NackError):
                channel.basic_publish("", "full", b"x")
    assert [event["name"] for event in cli.json("why --fate Purged")] == ["q"]
    assert "known: unroutable" in cli.fails(1, "why --fate purgd")
    assert "does not tell whether it was delivered" in cli.fails(4, "why never-sent")


def test_a_trace_from_start_to_story(cli, api):
    api.declare("q")
    assert "tracing queue q until" in cli("trace start --queue q --for 1h")
    assert "It would go to 'q'." in cli("publish q x --dry-run")
    assert "unroutable" in cli.fails(7, "publish typo x --dry-run")
    for task in "12":
        cli(f"publish q body-{task} -H id=task-{task}")
    assert cli("peek q -H id=task-2 --bodies") == "body-2\n"
    cli("consume q")
    cli("trace stop --queue q")
    assert [row["on"] for row in cli.json("trace list")] == [False]
    *table, summary = cli("why -H id=task-1").splitlines()
    fates = ["published", "queued", "delivered", "acknowledged"]
    assert [line.split()[2] for line in table[1:]] == fates
    assert summary == "It was acknowledged at queue 'q'."
    assert cli.json("why -H id=task-2 --story")["now"][0]["state"] == "waiting"
