"""A story is whole though several stores have its parts, and a store keeps its own failures."""

import pytest

from keepwhile.client import Client
from keepwhile.testing import Broker
from tests.harness.cluster import await_shares, queue_on
from tests.harness.http import Api
from tests.harness.support import eventually

pytestmark = pytest.mark.long


def test_a_story_from_two_stores(postgres):
    with Broker(storage=postgres.create_database(), stores=2) as broker:
        await_shares(broker, 32, 32)
        api = Api(broker)
        api.post("/api/traces/~/start", {})
        with Client(broker.zmq_url, timeout=30) as client:
            queues = [queue_on(broker, client, with_tree) for with_tree in (True, False)]
            for queue in queues:
                client.bind("amq.fanout", queue)
        api.publish("", "", exchange="amq.fanout", message_id="m")
        for queue in queues:
            api.take(queue, ackmode="reject_requeue_false")
        steps = api.get("/api/story?message_id=m")["steps"]
        for queue in queues:
            own = [step for step in steps if step["name"] == queue]
            assert [step["fate"] for step in own] == ["queued", "delivered", "dropped"]
            assert own[1]["client"]["user"] == "guest"
        assert [step["fate"] for step in steps if step["kind"] == "exchange"] == ["published"]

        failures = api.get("/api/why?message_id=m")
        assert len(failures) == 2
        broker.restart()
        eventually(lambda: api.call("GET", "/api/why?message_id=m").json == failures, 30)
        assert "Traceback" not in broker.logs()
