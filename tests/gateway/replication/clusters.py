"""One side of a test: a broker, seen through one vhost."""

from functools import cached_property

from tests.harness.support import eventually


def access_to(broker, **more):
    ports = {"amqp": broker.amqp_port, "mqtt": broker.mqtt_port, "stomp": broker.stomp_port}
    advertise = {name: f"{broker.host}:{port}" for name, port in ports.items()}
    login = {"url": broker.zmq_url, "user": "guest", "password": "guest"}
    return login | {"advertise": advertise | {"zmq": broker.zmq_url}} | more


def numbers(first, end):
    return [b"%d" % number for number in range(first, end)]


class Cluster:
    def __init__(self, broker, vhost, connect):
        self.broker, self.vhost, self._connect = broker, vhost, connect

    def connect(self, **options):
        return self._connect(self.broker, **options)

    @cached_property
    def client(self):
        return self.connect()

    def call(self, method, path="", body=None, queue="q"):
        answer = self.broker.http(method, f"/api/topics/{self.vhost}/{queue}{path}", body)
        assert answer.status < 300, answer
        return answer.json

    def declare(self, queue="q", arguments=None, type=None, **policy):
        self.call("PUT", "", {"type": type, "arguments": arguments or {}}, queue)
        if policy:
            self.set_policy(queue, **policy)

    def set_policy(self, queue="q", **policy):
        definition = {key.replace("_", "-"): value for key, value in policy.items()}
        self.call("PUT", "/policy", definition, queue)

    def stats(self, queue="q"):
        return self.call("GET", "/stats", queue=queue)

    def subscriptions(self, queue="q"):
        return sorted(each["name"] for each in self.stats(queue)["subscriptions"])

    def replicator(self, queue="q", **expected):
        """Waits until its only replicator reports these values."""

        def reported():
            (report,) = self.stats(queue)["replication"]
            assert report | expected == report, report
            return report

        return eventually(reported)

    def caught_up(self, queue="q"):
        return self.replicator(queue, state="running", backlog=0)

    def seal(self, queue="q", **policy):
        self.set_policy(queue, migrate_to="green", **policy)
        eventually(lambda: self.stats(queue)["sealed"])

    def run(self, job):
        return self.broker.http("POST", f"/api/jobs/{job}/run").json

    def take_all(self, queue="q"):
        taken = []
        while messages := self.client.get_many(queue, 1000):
            taken += messages
            for message in messages:
                message.ack()
        self.client.sync()
        return taken

    def bodies(self, queue="q"):
        return [message.body for message in self.client.peek(queue, 10_000)]
