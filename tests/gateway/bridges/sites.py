"""A vhost of some broker, as the tests of bridges use it."""

from urllib.parse import quote

from tests.harness.http import Api, payloads
from tests.harness.support import eventually

PATIENCE = 60


class Site(Api):
    def __init__(self, broker, vhost):
        super().__init__(broker, quote(vhost, safe=""))
        self.uri = broker.amqp_url_for(vhost)
        self.local = f"amqp:///{self.vhost}"

    def define(self, component, name, value):
        self.put(f"/api/parameters/{component}/~/{name}", {"value": value})

    def shovel(self, name, **keys):
        self.define("shovel", name, {key.replace("_", "-"): item for key, item in keys.items()})

    def federate(self, pattern, upstream, **keys):
        value = {key.replace("_", "-"): item for key, item in keys.items()}
        self.define("federation-upstream", "up", {"uri": upstream, **value})
        policy = {"pattern": pattern, "definition": {"federation-upstream-set": "all"}}
        self.put("/api/policies/~/federated", policy)

    def listen(self, queue, exchange, key):
        self.declare(queue)
        self.post(f"/api/bindings/~/e/{exchange}/q/{queue}", {"routing_key": key})

    def bridges(self):
        return self.get("/api/bridges/~")

    def wait_for(self, **wanted):
        """Returns the bridges, once all have these values."""

        def check():
            rows = self.bridges()
            assert all(wanted.items() <= row.items() for row in rows), rows
            return rows

        return eventually(check, PATIENCE, 0.1)

    def collect(self, queue, count):
        got = []
        eventually(lambda: got.extend(self.take(queue)) or len(got) >= count, PATIENCE, 0.05)
        return got

    def bodies(self, queue, count):
        return payloads(self.collect(queue, count))

    def keys_bound_to(self, exchange):
        bindings = self.get(f"/api/exchanges/~/{exchange}/bindings/source")
        return sorted(each["routing_key"] for each in bindings)
