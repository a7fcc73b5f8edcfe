"""Every row, with its peers, in the order of the page."""

from collections.abc import Callable
from functools import partial

from bench.brokers.base import Broker
from bench.brokers.keepwhile import Keepwhile, KeepwhileInterpreted, KeepwhileOnPostgres
from bench.brokers.peers import Mosquitto, RabbitMQ
from bench.lab import Lab
from bench.model import Line, Row, Side, Trials
from bench.rows import footprint, mqtt, native, queues, storm
from bench.rows.queues import AMQP091, AMQP10, STOMP, Crowd, Workload, pairs
from bench.rows.timing import latencies

_EVENTS = Workload(Crowd(publishers=4, window=200, consumers=4, prefetch=200), queues=4)
_TASKS = Workload(Crowd(publishers=50, window=1, consumers=40, prefetch=4), queues=4)
_WORKERS = Workload(Crowd(publishers=1, window=200, consumers=100, prefetch=1))
_TENANTS = Workload(Crowd(publishers=500, window=1, consumers=500, prefetch=10), queues=500)
_TRICKLE = Workload(Crowd(publishers=10, window=10, consumers=2, prefetch=10), measure=latencies)


def _keepwhile(workload: Workload) -> Side:
    return Side("Keepwhile", partial(workload.on_shared, Keepwhile, "classic"))


def _rabbitmq(workload: Workload, queue_type: str) -> Side:
    return Side(f"RabbitMQ {queue_type}", partial(workload.on_shared, RabbitMQ, queue_type))


def _rate(title: str, ours: Side, peer: Side | None = None) -> Line:
    return Line(title, "rate", "msg/s", ours, peer)


def _rate_row(name: str, title: str, workload: Workload, *queue_types: str) -> Row:
    ours = _keepwhile(workload)
    peers = [_rabbitmq(workload, kind) for kind in queue_types or ["classic"]]
    return Row(name, [_rate(title, ours, peer) for peer in peers])


def _latency_row(name: str, title: str, workload: Workload, queue_type: str) -> Row:
    ours, peer = _keepwhile(workload), _rabbitmq(workload, queue_type)
    median = Line(title, "median", "us", ours, peer)
    return Row(name, [median, Line("Its 99th percentile", "p99", "us", ours, peer)])


def _mqtt_sides(trials: Callable[[type[Broker], Lab], Trials], slow: bool = False) -> list[Side]:
    return [Side(kind.name, partial(trials, kind), slow) for kind in (Keepwhile, Mosquitto)]


def _mqtt_row(name: str, title: str, trials: Callable[[type[Broker], Lab], Trials]) -> Row:
    return Row(name, [_rate(title, *_mqtt_sides(trials))])


def _everyday_rows() -> list[Row]:
    connecting = "Connecting and subscribing those 4,000, one after another"
    return [
        _rate_row("events", "Services that stream events", _EVENTS),
        _rate_row("tasks", "Web processes that feed a task queue", _TASKS),
        _rate_row("workers", "100 workers that take one job at a time", _WORKERS),
        _rate_row("tenants", "A queue for each of 500 customers", _TENANTS),
        _mqtt_row("fleet-in", "2,000 MQTT sensors that report", partial(mqtt.fleet, 4)),
        _mqtt_row("fleet-pairs", "2,000 sensors with a listener each", partial(mqtt.fleet, 2000)),
        Row("connecting", [Line(connecting, "connect", "s", *_mqtt_sides(mqtt.connecting))]),
        _latency_row("trickle", "Median latency of a quiet broker", _TRICKLE, "quorum"),
    ]


def _protocol_rows() -> list[Row]:
    crowd = partial(Crowd, 20, 20, 8, 100)
    rows = [
        ("amqp10", "AMQP 1.0", crowd(AMQP10, AMQP10)),
        ("stomp", "STOMP", crowd(STOMP, STOMP)),
        ("amqp091-to-amqp10", "From AMQP 0-9-1 to AMQP 1.0", crowd(AMQP091, AMQP10)),
        ("stomp-to-amqp091", "From STOMP to AMQP 0-9-1", crowd(STOMP, AMQP091)),
    ]
    devices = Workload(crowd().from_devices, queues=4)
    return [
        *(_rate_row(name, title, Workload(wire, queues=4)) for name, title, wire in rows),
        _rate_row("mqtt-to-amqp091", "From MQTT to AMQP 0-9-1", devices),
    ]


def _uniform_rows() -> list[Row]:
    own = Side("Keepwhile", native.keepwhile_load), Side("NATS JetStream", native.jetstream)
    small, topic = Workload(pairs()), Workload(queues.topic_exchange, queues=10)
    postgres = Side("Keepwhile", partial(small.on_fresh, KeepwhileOnPostgres, "classic"))
    # Brokers of their own, which are killed: RabbitMQ is slow to delete the bindings.
    routers = (
        Side("Keepwhile", partial(topic.on_fresh, Keepwhile, "classic")),
        Side("RabbitMQ classic", partial(topic.on_fresh, RabbitMQ, "classic")),
    )
    transient = Workload(pairs(window=1, persistent=False), measure=latencies)
    return [
        _rate_row("100b", "One stream of uniform 100-byte messages", small, "classic", "quorum"),
        _rate_row("1kb", "1 KB", Workload(pairs(1024))),
        _rate_row("16kb", "16 KB, 200 in flight", Workload(pairs(16 * 1024, 200)), "quorum"),
        _rate_row("1mb", "1 MB, 8 in flight", Workload(pairs(1024 * 1024, 8)), "quorum"),
        _rate_row("one-in-flight", "One message in flight", Workload(pairs(window=1)), "quorum"),
        _latency_row("latency-transient", "Median latency, transient", transient, "classic"),
        Row("topic", [_rate("Topic exchange, 10,000 bindings", *routers)]),
        _rate_row("fan-out", "Fan-out to 100 queues", Workload(queues.fan_out, 100)),
        Row("postgres", [_rate("Stored in PostgreSQL", postgres, _rabbitmq(small, "quorum"))]),
        Row("native", [_rate("Each broker's own protocol", *own)]),
        _mqtt_row("mqtt-qos1", "MQTT QoS 1, one to one", partial(mqtt.one_to_one, 1)),
        _mqtt_row("mqtt-qos0", "MQTT QoS 0, one to one", partial(mqtt.one_to_one, 0)),
        _mqtt_row("mqtt-fan-out", "MQTT QoS 0, one to 1,000", mqtt.fan_out),
    ]


def _builds_row() -> Row:
    interpreted = partial(_TASKS.on_fresh, KeepwhileInterpreted, "classic")
    sides = _keepwhile(_TASKS), Side("Keepwhile, interpreted", interpreted)
    return Row("interpreted", [_rate("Web processes that feed a task queue", *sides)])


def _flag_sides(
    trials: Callable[[Callable[[], Keepwhile], Lab], Trials], slow: bool = False, **settings: str
) -> list[Side]:
    makers = {
        "on": partial(Keepwhile, **settings),
        "off": partial(Keepwhile, **settings, feature_flags=""),
    }
    return [
        Side(f"Keepwhile, flag {state}", partial(trials, make), slow)
        for state, make in makers.items()
    ]


def _storm_row(name: str, count: int) -> Row:
    on, off = _flag_sides(partial(storm.storms_on_fresh, count))
    peer = Side("RabbitMQ", partial(storm.storms_on_shared, count, RabbitMQ), slow=count > 2000)
    lines = [
        Line(f"Cleaning up {count:,} exclusive queues", "clean_up", "s", on, peer),
        Line("The same with the flag off", "clean_up", "s", off, peer),
        Line("A bystander's worst latency meanwhile", "bystander", "ms", on, peer),
        Line("Setting those queues up", "set_up", "s", on, peer),
    ]
    return Row(name, lines)


def _clean_up_rows() -> list[Row]:
    def with_and_without_flag(title: str, figure: str, on: Side, off: Side) -> list[Line]:
        return [Line(title, figure, "s", on), Line("The same with the flag off", figure, "s", off)]

    crowds = _flag_sides(partial(storm.storms_on_fresh, 100_000), slow=True, gateways="2")
    bindings = _flag_sides(storm.many_bindings, slow=True)
    largest = with_and_without_flag("Cleaning up 100,000, on 2 gateways", "clean_up", *crowds)
    bound = with_and_without_flag("Deleting a queue with 100,000 bindings", "delete", *bindings)
    return [
        _storm_row("storm-2k", 2000),
        _storm_row("storm-10k", 10_000),
        Row("storm-100k", largest),
        Row("bindings", bound),
    ]


def _footprint_rows() -> list[Row]:
    idle = Side("Keepwhile", footprint.idle)
    topics = Side("Keepwhile", footprint.idle_topics, slow=True)
    backlog = Side("Keepwhile", footprint.backlog)
    peer_backlog = Side("RabbitMQ classic", footprint.peer_backlog, slow=True)
    connections = _mqtt_sides(mqtt.many_connections, slow=True)
    compaction = Side("Keepwhile", footprint.compaction, slow=True)
    delayed = Side("Keepwhile", footprint.delayed, slow=True)
    rows = {
        "idle": [
            Line("From `keepwhile up` to ready", "ready", "s", idle),
            Line("Idle: CPU time of all processes, of one core", "cpu", "%", idle),
            Line("Idle: memory of all processes", "memory", "MB", idle),
        ],
        "idle-topics": [
            Line("100,000 idle topics: CPU time of store and scheduler", "cpu", "%", topics),
            Line("The store's peak memory with them", "memory", "MB", topics),
            Line("From a restart with them to the first delivery", "restart", "s", topics),
        ],
        "backlog": [
            _rate("Draining a backlog of 5 million", backlog, peer_backlog),
            Line("The store's peak memory with that backlog", "memory", "MB", backlog),
            Line("From a restart with it to the first delivery", "first_delivery", "s", backlog),
        ],
        "mqtt-connections": [
            _rate("MQTT QoS 1 to 10,000 connections, a topic each", *connections),
            Line("Memory for each idle connection", "memory", "KB", *connections),
        ],
        "compaction": [
            Line("Compacting a million messages", "duration", "s", compaction),
            Line("A bystander's worst latency meanwhile", "bystander", "ms", compaction),
        ],
        "delayed": [
            _rate("Publishing a million delayed messages", delayed),
            Line("The store's peak memory with them", "memory", "MB", delayed),
        ],
    }
    return [Row(name, lines) for name, lines in rows.items()]


# Each is a table of docs/performance.md, and a name on the command line.
GROUPS = {
    "everyday": _everyday_rows(),
    "protocols": _protocol_rows(),
    "uniform": _uniform_rows(),
    "clean-up": _clean_up_rows(),
    "footprint": _footprint_rows(),
    "builds": [_builds_row()],
}
ROWS = [row for rows in GROUPS.values() for row in rows]
# The README shows the first line of each of these.
HEADLINES = [*GROUPS["everyday"], *(row for row in ROWS if row.name in ("100b", "storm-10k"))]
