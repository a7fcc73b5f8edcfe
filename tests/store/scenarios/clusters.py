from keepwhile.actors.model.records import Parameter
from tests.store.scenarios import scenario


@scenario
def replication(rig):
    topic = rig.gateway.declare(replicate_to=["green"])
    return lambda: "replicator:green" in [s.name for s in rig.gateway.stats(topic).subscriptions]


@scenario
def cluster_migration(rig):
    rig.gateway.put(Parameter("", "cluster", "green", {"url": "tcp://127.0.0.1:1"}))
    topic = rig.gateway.declare(migrate_to="green")
    return lambda: rig.gateway.stats(topic).sealed
