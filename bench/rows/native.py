"""The main workload on each broker's own protocol."""

import resource

from bench.brokers.keepwhile import Keepwhile
from bench.brokers.peers import Nats
from bench.errors import VerificationError
from bench.generator import nats
from bench.generator.contents import bare
from bench.generator.flow import Flow
from bench.generator.ledger import Expected, Ledger
from bench.lab import Lab
from bench.model import Trials
from bench.rows.queues import BODY_BYTES, PREFETCH, WINDOW
from bench.rows.timing import Meter, rates


def jetstream(lab: Lab) -> Trials:
    with lab.fresh(Nats) as broker:
        port, stream, contents = broker.ports["own"], lab.new_name(), bare(BODY_BYTES, BODY_BYTES)
        config = {"name": stream, "subjects": [stream], "storage": "file", "retention": "workqueue"}
        nats.request(port, f"STREAM.CREATE.{stream}", config)
        consumer = nats.NatsConsumer(port, stream, Ledger(Expected(contents)), PREFETCH)
        publisher = nats.NatsPublisher(port, stream, contents, WINDOW)
        with Flow([publisher], [consumer], lead=10 * WINDOW, gathers=True) as flow:
            yield from rates(lab, broker, flow)


def keepwhile_load(lab: Lab) -> Trials:
    broker = lab.shared(Keepwhile)
    messages = int(_load(broker, 50_000) * lab.options.seconds)
    while True:
        meter, children_before = Meter(broker), _children_cpu_seconds()
        rate = _load(broker, messages)
        sample = meter.sample(messages)
        sample.figures["rate"] = rate  # Its own figure leaves out its start-up.
        sample.cpu_us["generator"] = (_children_cpu_seconds() - children_before) / messages * 1e6
        broker.settle()
        yield sample


def _load(broker: Keepwhile, messages: int) -> float:
    report = broker.command("load", "--messages", str(messages), "--size", str(BODY_BYTES))
    if report["received"] != messages or report["lost"] or report["duplicated"]:
        raise VerificationError(f"keepwhile load sent {messages} and reported {report}")
    return float(report["messages_per_second"])


def _children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
