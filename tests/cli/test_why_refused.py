"""After a publish to a misspelled or forbidden exchange, `why` names the cause, in any protocol."""

from contextlib import ExitStack

import pika
import pytest

from keepwhile.client import Client, Refused
from tests.harness.mqtt import Clients
from tests.harness.stomp import Bare, frame
from tests.harness.support import eventually

pytestmark = pytest.mark.filterwarnings("ignore:BlockingConnection is deprecated")


def amqp091(api, exchange, in_transaction=False):
    with pika.BlockingConnection(pika.URLParameters(api.broker.amqp_url_for(api.vhost))) as link:
        channel = link.channel()
        (channel.tx_select if in_transaction else channel.confirm_delivery)()
        with pytest.raises(pika.exceptions.ChannelClosedByBroker):
            channel.basic_publish(exchange, "k", b"", pika.BasicProperties(message_id="m"))
            channel.tx_commit()


def transaction(api, exchange):
    amqp091(api, exchange, in_transaction=True)


def amqp10(api, exchange, anonymous=True):
    proton, utils = pytest.importorskip("proton"), pytest.importorskip("proton.utils")
    url, address = f"amqp://{api.broker.host}:{api.broker.amqp_port}", f"/exchanges/{exchange}/k"
    connection = utils.BlockingConnection(url, virtual_host=f"vhost:{api.vhost}")
    with pytest.raises(proton.ProtonException):
        sender = connection.create_sender(None if anonymous else address, name="link")
        sender.send(proton.Message(id="m", address=address))
    connection.close()


def stomp(api, exchange):
    destination = "/queue/k" if exchange == "amq.default" else f"/exchange/{exchange}/k"
    with Bare(api.broker, api.vhost) as client:
        client.write(frame("SEND", {"destination": destination, "message-id": "m"}))
        assert client.read().command == "ERROR"


def zeromq(api, exchange):
    with Client(api.broker.zmq_url, vhost=api.vhost) as client, pytest.raises(Refused):
        client.publish("k", b"", exchange=exchange, message_id="m")


def http(api, exchange):
    assert api.try_publish("k", exchange=exchange, message_id="m").status in (401, 404)


@pytest.fixture
def restricted(api):
    api.put("/api/permissions/~/guest", {"configure": ".*", "write": "^typo$", "read": ".*"})
    return api


@pytest.mark.parametrize("publish", [amqp091, transaction, amqp10, stomp, zeromq, http])
def test_the_cause_is_told(cli, restricted, publish):
    for exchange, cause in (("typo", "no exchange 'typo'"), ("amq.topic", "write access to")):
        publish(restricted, exchange)
        eventually(lambda e=exchange: restricted.get(f"/api/why?vhost=~&exchange={e}"))
        assert f"was refused at exchange '{exchange}' ({cause}" in cli("why m")


def test_a_stomp_send_that_may_not_declare_its_queue(cli, restricted):
    stomp(restricted, "amq.default")
    eventually(lambda: restricted.get("/api/why?vhost=~"))
    assert "write access to exchange 'amq.default'" in cli("why m")


def test_mqtt(cli, restricted):
    with ExitStack() as stack:
        client = Clients(restricted.broker, stack)(
            user=f"{restricted.vhost}:guest", password="guest"
        )
        assert client.publish("door/1", CorrelationData=b"c").reason == 0x87
    eventually(lambda: restricted.get("/api/why?vhost=~"))
    for words in ("why --routing-key door/1", "why --correlation-id c"):
        assert "write access to exchange 'amq.topic'" in cli(words)


def test_a_link_that_was_refused_before_its_first_message(cli, restricted):
    amqp10(restricted, "typo", anonymous=False)
    eventually(lambda: restricted.get("/api/why?vhost=~"))
    assert "without a known id: refused at exchange 'typo' (no exchange" in cli.fails(4, "why m")
