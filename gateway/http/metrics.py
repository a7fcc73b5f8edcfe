"""Our own totals, for Prometheus. No label holds a name that a client chose."""

from collections.abc import Iterable, Iterator, Mapping

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from keepwhile import __version__
from keepwhile.actors.model import records
from keepwhile.actors.model.vocabulary import Reason, TopicState
from keepwhile.gateway.core.replica import Replica
from keepwhile.gateway.http.survey import Survey
from keepwhile.gateway.http.table import Json

# A row has a process's field, the metric's name and its help. A name in `_total` is a counter.
_OF_PROCESSES = (
    ("running", "process_up", "1 if the process answered"),
    ("rss_bytes", "process_resident_memory_bytes", "Resident memory"),
    ("cpu_seconds", "process_cpu_seconds_total", "CPU time"),
    ("connections_opened", "connections_opened_total", "Connections that logged in"),
    ("connections_blocked", "connections_blocked", "Publishers that an alarm holds up"),
    ("channels", "channels", "Open channels"),
    ("consumers", "consumers", "Consumers"),
    ("commits", "store_commits_total", "Commits"),
    ("commit_seconds", "store_commit_seconds_total", "Time spent committing"),
    ("cache_bytes", "store_cache_bytes", "Messages in memory"),
    ("disk_bytes", "store_disk_bytes", "Size of the database"),
    ("wal_bytes", "store_wal_bytes", "Size of the write-ahead log"),
    ("disk_free_bytes", "store_disk_free_bytes", "Free disk space"),
    ("delayed", "messages_delayed", "Messages that delayed exchanges hold"),
)
_OF_COUNTS = (
    ("published", "messages_published_total", "Messages that topics accepted"),
    ("published_bytes", "messages_published_bytes_total", "Body bytes that topics accepted"),
    ("delivered", "messages_delivered_total", "Deliveries"),
    ("redelivered", "messages_redelivered_total", "Deliveries that were not the first"),
    ("acknowledged", "messages_acknowledged_total", "Acknowledgements"),
)
_OBJECTS = (records.Vhost, records.User, records.Exchange, records.Binding, records.Policy)

_Samples = Iterable[tuple[tuple[str, ...], float]]


def _family(name: str, text: str, labels: tuple[str, ...], samples: _Samples) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"keepwhile_{name}", text, labels=labels)
    for values, value in samples:
        family.add_metric(values, float(value))
    return family


def _nested(tables: Mapping[str, Mapping[str, float]], always: Iterable[str] = ()) -> _Samples:
    zeros = dict.fromkeys(map(str, always), 0.0)
    return (((a, b), n) for a, table in tables.items() for b, n in {**zeros, **table}.items())


def _of_processes(seen: Survey) -> Iterator[Metric]:
    processes = seen.processes()
    for field, name, text in _OF_PROCESSES:
        samples = (((p["name"],), p[field]) for p in processes if p.get(field) is not None)
        yield _family(name, text, ("process",), samples)
    roles = [process["role"] for process in processes if process["running"]]
    running = (((role,), roles.count(role)) for role in ("store", "gateway", "scheduler"))
    yield _family("processes", "Processes that answered", ("role",), running)
    protocols = {name: facts["protocols"] for name, facts in seen.gateways.items()}
    yield _family("connections", "Open connections", ("process", "protocol"), _nested(protocols))


def _of_stores(seen: Survey) -> Iterator[Metric]:
    stores = {(store.name,): store for store in seen.stores}.items()
    for field, name, text in _OF_COUNTS:
        yield _family(name, text, ("process",), ((k, getattr(s.counts, field)) for k, s in stores))
    for field, text in (("ready", "Waiting messages"), ("unacknowledged", "Unsettled deliveries")):
        samples = ((key, getattr(store, field)) for key, store in stores)
        yield _family(f"messages_{field}", text, ("process",), samples)
    yield _family("alarms", "Active alarms", ("process",), ((k, len(s.alarms)) for k, s in stores))
    for field, name, text, label, always in (
        ("states", "topics", "Topics by state", "state", list(TopicState)),
        ("rejections", "messages_rejected_total", "Rejected publishes", "reason", list(Reason)),
        ("discards", "messages_discarded_total", "Messages that did not arrive", "reason", []),
    ):
        tables = {store.name: getattr(store, field) for store in seen.stores}
        yield _family(name, text, ("process", label), _nested(tables, always))


def _of_jobs(jobs: list[Json]) -> Iterator[Metric]:
    # The label `job` is Prometheus's own.
    for name, text, read in (
        ("job_runs_total", "Runs", lambda job: job["runs"]),
        ("job_effects_total", "What the job changed", lambda job: job["effects"]),
        ("job_failing", "1 if it has an error to show", lambda job: bool(job["last_error"])),
        ("job_duration_seconds", "Its last run", lambda job: (job["last_duration_ms"] or 0) / 1000),
    ):
        yield _family(name, text, ("name",), (((job["name"],), read(job)) for job in jobs))
    refusals = _nested({job["name"]: job["refusals"] for job in jobs})
    yield _family("job_refusals_total", "Steps that a store refused", ("name", "state"), refusals)


class _Collected(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families


def exposition(replica: Replica, seen: Survey, jobs: list[Json]) -> bytes:
    objects = (((kind.__name__.lower(),), replica.count(kind)) for kind in _OBJECTS)
    families = [
        _family("build_info", "The version", ("version",), [((__version__,), 1)]),
        _family("objects", "Records by kind", ("kind",), objects),
        *_of_processes(seen),
        *_of_stores(seen),
        *_of_jobs(jobs),
    ]
    return generate_latest(_Collected(families))
