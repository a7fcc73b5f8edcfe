"""Makes the present format's fixtures. Once a format is released, they must stay as they are."""

import re
import subprocess
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

import apsw
import pika

from keepwhile.actors.model.messages import Messages, make_route
from keepwhile.actors.model.vocabulary import Encoding
from keepwhile.client import Client
from keepwhile.store.disk import Disk, Key
from keepwhile.store.storage import FORMAT_VERSION
from keepwhile.store.storage.postgres import PostgresStorage
from keepwhile.store.storage.sqlite import FILE_NAME, SqliteStorage
from keepwhile.store.storage.structures import JournalRecord, TopicChange
from keepwhile.testing import Broker
from tests.harness.amqp091 import connect_pika
from tests.harness.mqtt import CONNACK, PUBLISH, PUBREC, PUBREL, Raw, Will, connect_packet
from tests.harness.postgres import Postgres, programs
from tests.harness.protocols import PROTOCOLS, Letter, Login
from tests.harness.support import eventually
from tests.system.format import DAY_SECONDS, HERE, LARGE_BODY, LONG_NAME, MADE_SECONDS, set_clock

DAY_MS = 1000 * DAY_SECONDS
FOR_EVER = 0xFFFFFFFF


def call(broker, method, path, body=None):
    answer = broker.http(method, f"/api/{path}", body)
    assert answer.status < 300, answer
    return answer.json


def definitions(broker, client):
    everything = {"configure": "", "write": ".*", "read": "^reports"}
    call(broker, "PUT", "vhosts/shop", {"description": "The shop", "tags": ["live"]})
    call(broker, "PUT", "users/ann", {"password": "secret", "tags": "monitoring"})
    call(broker, "PUT", "permissions/shop/ann", everything)
    topics = {"exchange": "amq.topic", "write": "^ann", "read": ".*"}
    call(broker, "PUT", "topic-permissions/shop/ann", topics)
    policy = {"pattern": "^limited", "definition": {"max-length": 5}, "priority": 3}
    call(broker, "PUT", "policies/%2F/limit", policy | {"apply-to": "queues"})
    call(broker, "PUT", "default-policy", {"lagging-messages": 123})
    call(broker, "PUT", "global-parameters/colour", {"value": {"name": "teal"}})
    client.declare_queue("limited", type="quorum")
    call(broker, "PUT", "topics/%2F/limited/policy", {"delivery-limit": 7})
    client.declare_exchange("by-header", "headers", auto_delete=True)
    client.bind("by-header", "limited", arguments={"x-match": "all", "size": 4})
    client.bind("amq.direct", "by-header", "onward", to_exchange=True)
    client.publish("limited", "returned twice").check()
    for _ in range(2):
        client.get("limited").nack()


def encodings(broker, client):
    client.declare_queue("encodings")
    client.bind("amq.topic", "encodings", "encoded.*")
    for protocol in PROTOCOLS:
        name = protocol.__name__
        with protocol(broker, Login()) as endpoint:
            endpoint.publish(
                Letter(name.encode(), f"encoded.{name}", {"h": "é"}, "text/plain", "c")
            )


def queues(client):
    client.declare_queue("priorities", arguments={"x-max-priority": 9})
    for priority in (0, 9, 4):
        client.publish("priorities", str(priority), priority=priority).check()

    client.declare_queue("holes")
    client.publish_batch("holes", list("abcde")).check()
    for message in client.get_many("holes", 4):
        message.ack() if message.text in "ac" else message.nack()

    for name in ("left", "right"):
        client.declare_queue(name)
        client.bind("amq.fanout", name)
    client.publish("", LARGE_BODY, exchange="amq.fanout").check()
    client.publish("left", LARGE_BODY[::-1]).check()

    client.declare_queue("deadlines")
    client.publish("deadlines", "lasting").check()
    client.publish("deadlines", "fleeting", ttl_ms=DAY_MS).check()

    client.declare_queue("spilled")
    client.publish("spilled", "transient", persistent=False).check()


def forwarding(broker, client):
    for source, target in (("dying", "dead"), ("dying-slowly", "fenced")):
        client.declare_queue(target)
        to_target = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": target}
        client.declare_queue(source, arguments=to_target)
    call(broker, "POST", "topics/%2F/fenced/fence", {"reason": "for the fixture"})
    for source in ("dying", "dying-slowly"):
        client.publish(source, f"from {source}").check()
        client.get(source).reject()

    client.declare_exchange("later", "x-delayed-message", arguments={"x-delayed-type": "direct"})
    client.declare_queue("reminders")
    for key in ("remind", "copy"):
        client.bind("later", "reminders", key)
    with connect_pika(broker) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        delayed = pika.BasicProperties(delivery_mode=2, headers={"x-delay": DAY_MS, "CC": ["copy"]})
        channel.basic_publish("later", "nowhere", b"tomorrow", delayed)


def logs(broker, client):
    client.declare_queue("once")
    client.publish("once", "in the snapshot", producer="meter", sequence=0).check()
    call(broker, "POST", "jobs/dedup_snapshot/run")
    client.publish("once", "in the journal", producer="meter", sequence=1).check()

    client.declare_queue("prices", type="log")
    client.subscribe("prices", "behind")
    client.subscribe("prices", "ahead")
    client.publish_batch("prices", ["1", "2", "3"], keys=["tea", "jam", "tea"]).check()
    client.skip("prices", "ahead", 2)
    call(broker, "POST", "topics/%2F/prices/compact")
    call(broker, "PUT", "topics/%2F/prices/subscriptions/latest", {"compacted": True})

    client.declare_queue("events", type="stream")
    client.publish_batch("events", ["first", "second"]).check()


def mqtt(broker, stack):
    def connect(client_id, **options):
        raw = stack.enter_context(closing(Raw(broker.mqtt_port)))
        raw.send(connect_packet(client_id, clean=False, SessionExpiryInterval=FOR_EVER, **options))
        assert raw.expect(CONNACK).reason == 0
        return raw

    sleeper = connect("sleeper")
    sleeper.subscribe("news/#", "wills/#", options=2, SubscriptionIdentifier=7)
    sleeper.subscribe("$share/workers/jobs")
    sleeper.disconnect()

    sender = connect("sender")
    sender.publish("news/today", b"queued", ContentType="text/plain", MessageExpiryInterval=10**9)
    sender.publish("jobs", b"shared")
    sender.publish("kept/short", b"retained", retain=True, UserProperty=[("unit", "C")])
    sender.publish(LONG_NAME, b"long", retain=True)

    # Three exchanges of packets that are left half done.
    receiver = connect("receiver")
    receiver.subscribe("exact", options=2)
    sender.send(sender.publish_packet("exact", b"once", qos=2, id=41))
    sender.expect(PUBREC)
    receiver.ack(PUBREC, receiver.expect(PUBLISH).id)
    receiver.expect(PUBREL)
    receiver.subscribe("kept/short", options=2)
    receiver.expect(PUBLISH)

    connect("present", will=Will("wills/present", b"crashed", retain=True))
    delay = {"WillDelayInterval": DAY_SECONDS}
    connect("absent", will=Will("wills/absent", b"overdue", properties=delay)).disconnect(0x04)


def passing_things(client):
    """What a crash leaves behind, and the next start removes."""
    client.declare_queue("exclusive", exclusive=True)
    client.declare_queue("not-durable", durable=False)
    client.declare_queue("auto-delete", auto_delete=True)
    client.consume("auto-delete")


def added_in_format_2(broker, client, stack):
    """Pages, an entry that joins runs, a large cell, and changes that only the journal has."""
    client.declare_queue("carried")
    client.declare_queue("joined")
    for body in ("early", "late"):
        client.publish("joined", body).check()
        broker.advance_clock(10)
    unload(broker, client, "joined")

    client.declare_queue("gaps")
    for number in range(200):
        client.publish("gaps", str(number)).check()
    for message in client.get_many("gaps", 200):
        message.nack() if int(message.text) % 2 else message.ack()
    unload(broker, client, "gaps")
    client.publish("gaps", "journaled").check()
    client.get("gaps").ack()

    raw = stack.enter_context(closing(Raw(broker.mqtt_port)))
    raw.send(connect_packet("large"))
    raw.expect(CONNACK)
    raw.publish("large", LARGE_BODY, retain=True, MessageExpiryInterval=10**9)


def unload(broker, client, queue):
    client.sync()
    call(broker, "POST", f"topics/%2F/{queue}/unload")
    eventually(lambda: call(broker, "GET", f"topics/%2F/{queue}")["state"] == "ACTIVE")


def carry_a_change(storage):
    """A store does this only for a damaged topic, and the fixture is to be sound."""
    with closing(storage):
        disk = Disk(storage)
        (queue,) = (n.id for n in disk.read_tree().nodes if n.record.path[-1] == "carried")
        run = Messages(Encoding.NATIVE, True, [make_route(b"", b"carried")], [b""], [b"carried"])
        record = JournalRecord([run], [TopicChange(queue, 1, [0, 1000 * MADE_SECONDS, 0], [])])
        disk.put(queue, Key.CARRIED + (1).to_bytes(8), record)
        disk.commit()


def crash_a_broker(**settings):
    with (
        Broker(job_intervals={"dedup_snapshot": 10**6}, **settings) as broker,
        ExitStack() as stack,
    ):
        set_clock(broker, MADE_SECONDS)
        client = stack.enter_context(Client(broker.zmq_url, reconnect_seconds=0, timeout=60))
        definitions(broker, client)
        encodings(broker, client)
        queues(client)
        forwarding(broker, client)
        logs(broker, client)
        mqtt(broker, stack)
        added_in_format_2(broker, client, stack)
        passing_things(client)
        unload(broker, client, "spilled")
        client.sync()
        broker.kill()


def make_for_sqlite(target):
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary) / "data"
        crash_a_broker(data_dir=folder)
        carry_a_change(SqliteStorage.in_folder(folder))
        target.parent.mkdir(exist_ok=True)
        target.unlink(missing_ok=True)
        with closing(apsw.Connection(str(folder / FILE_NAME))) as db:
            db.execute("VACUUM INTO ?", (str(target),))


def make_for_postgres(target):
    with Postgres() as server:
        url = server.create_database()
        crash_a_broker(storage=url)
        carry_a_change(PostgresStorage(url, term=1))
        command = [programs() / "pg_dump", "--no-owner", "--inserts", url]
        dump = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    # Comments, psql's own commands and the socket's folder are no part of the data.
    dump = re.sub(r"(?m)^(--.*|\\.*|)\n", "", dump)
    target.write_text(re.sub(r'ipc://[^"]*/', "ipc://", dump))


if __name__ == "__main__":
    make_for_sqlite(HERE / f"format-{FORMAT_VERSION}" / FILE_NAME)
    make_for_postgres(HERE / f"postgresql-{FORMAT_VERSION}.sql")
