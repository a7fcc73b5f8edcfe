"""Federated exchanges and queues, and the exchange that RabbitMQ declares at its upstream."""

import pika

from tests.harness.http import names
from tests.harness.support import eventually


def test_two_exchanges_federate_each_other_without_a_loop(here, there):
    for site in (here, there):
        site.put("/api/exchanges/~/news", {"type": "topic"})
    for site, other in ((here, there), (there, here)):
        site.federate("^news$", other.uri, max_hops=2)
    here.listen("q", "news", "sport.*")
    there.listen("q", "news", "#")
    for site in (here, there):
        eventually(lambda site=site: site.keys_bound_to("news") == ["#", "sport.*"])
    there.publish("weather", "unwanted", exchange="news")
    there.publish("sport.ski", "from there", exchange="news")
    (message,) = here.collect("q", 1)
    (hop,) = message["properties"]["headers"]["x-received-from"]
    assert (message["payload"], hop["exchange"]) == ("from there", "news")
    assert hop["uri"] == there.uri.replace(":guest@", "@")
    here.publish("sport.run", "from here", exchange="news")
    assert there.bodies("q", 3) == ["unwanted", "from there", "from here"]
    here.wait_for(moved=1, looped=1)

    here.delete("/api/queues/~/q")
    eventually(lambda: there.keys_bound_to("news") == ["#"])
    (link,) = here.get("/api/federation-links/~")
    assert (link["status"], link["exchange"], link["upstream"]) == ("running", "news", "up")
    here.delete("/api/policies/~/federated")
    eventually(lambda: names(there.get("/api/queues/~")) == ["q"])


def test_a_federated_queue_draws_only_for_its_own_consumers(here, there, channel):
    here.declare("jobs")
    there.declare("jobs")
    for site, other in ((here, there), (there, here)):
        site.federate("^jobs$", other.uri)
    there.publish("jobs", *"abc")
    here.wait_for(state="running", lag=3, moved=0)
    got = []
    for _, _, body in channel.consume("jobs", auto_ack=True, inactivity_timeout=60):
        got.append(body)
        if len(got) == 3:
            break
    assert got == [b"a", b"b", b"c"]
    channel.cancel()
    for site in (there, here):
        eventually(lambda site=site: site.get("/api/queues/~/jobs")["consumers"] == 0)


def test_the_upstream_exchange_keeps_back_what_must_not_go_downstream(here, channel):
    arguments = {"x-max-hops": 2, "x-downstream-name": "rabbit", "x-downstream-vhost": "/"}
    channel.exchange_declare("link", "x-federation-upstream", internal=True, arguments=arguments)
    channel.exchange_bind("link", "amq.fanout")
    here.listen("q", "link", "")
    other, downstream = ({"cluster-name": name, "vhost": "/"} for name in ("other", "rabbit"))
    histories = {"new": [], "once": [other], "twice": [other, other], "back": [downstream]}
    for body, history in histories.items():
        properties = pika.BasicProperties(headers={"x-received-from": history})
        channel.basic_publish("amq.fanout", "", body, properties)
    assert here.bodies("q", 2) == ["new", "once"]
