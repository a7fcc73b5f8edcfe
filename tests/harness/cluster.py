"""Steps that the cluster's tests share."""

from keepwhile.actors.cluster.map import Member
from tests.harness.support import eventually, unique


def begin_term(directory, name="store"):
    """Joins as a store does, taking over from any other. Returns the new term."""
    with directory.changing() as (cluster, _):
        cluster.members = {name: Member("", "", [])}
        cluster.rebalance()
        return cluster.start_term(name).term


def topic_path(name):
    return f"/api/topics/%2F/{name}"


def stores(broker):
    answer = broker.http("GET", "/api/stores")
    assert answer.status == 200, answer
    return answer.json


def await_shares(broker, *bundles):
    """Waits until the stores have these numbers of bundles, to within one."""

    def reached():
        shares = sorted(store["bundles"] for store in stores(broker))
        return len(shares) == len(bundles) and all(
            abs(share - wanted) <= 1 for share, wanted in zip(shares, sorted(bundles), strict=True)
        )

    eventually(reached, 30)


def tree_store(broker):
    return next(store["name"] for store in stores(broker) if store["tree"])


def owner(broker, name):
    answer = broker.http("GET", topic_path(name))
    assert answer.status == 200, answer
    return answer.json["owner"]


def queue_on(broker, client, with_tree, **options):
    """A new queue on the store that has the tree, or on another."""
    tree = tree_store(broker)
    while True:
        name = client.declare_queue(unique("queue"), **options).name
        if (owner(broker, name) == tree) == with_tree:
            return name
        client.delete_queue(name)
