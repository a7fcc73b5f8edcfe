"""Three hosts, each with a store, a gateway and a scheduler. Two of them run PostgreSQL."""

import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from keepwhile.actors.host.runtime import running_processes
from keepwhile.actors.host.settings import Settings
from keepwhile.actors.host.settings_file import listening_ports
from keepwhile.actors.link import curve
from keepwhile.testing import Broker
from tests.harness.cluster import stores
from tests.harness.postgres import USER, Postgres
from tests.harness.support import eventually
from tests.system.hosts.network import network

PATIENCE_SECONDS = 90
PROCESSES = ("store-0", "gateway-0", "scheduler-0")


class Host:
    def __init__(self, place, postgres, url, key_file):
        self.place = place
        self.name = place.name
        self.postgres = postgres
        self.broker = Broker(
            storage=url,
            cluster_key_file=key_file,
            host="0.0.0.0",
            advertised_host=place.address,
            test_clock=False,
            **listening_ports(Settings()),
        )

    @property
    def store_name(self):
        return f"store-0@{(self.broker.data_dir / 'node-id').read_text()}"

    def start(self):
        """Whatever is missing."""
        with self.place.entered():
            self.broker.start(wait=False)

    def await_processes(self):
        settings = self.broker.settings
        eventually(lambda: all(p.ready for p in running_processes(settings)), PATIENCE_SECONDS)

    def http(self, *request):
        with self.place.entered():
            return self.broker.http(*request)

    def await_stores(self, hosts):
        """Until the stores of these hosts serve everything, and answer its gateway."""

        def served():
            try:
                found = stores(self)
            except OSError as error:
                raise AssertionError(f"the gateway of {self.name}: {error}") from None
            assert sum(store["bundles"] for store in found) == 64, found
            serving = {store["name"] for store in found if store["bundles"]}
            assert serving == {host.store_name for host in hosts}, found
            return True

        eventually(served, PATIENCE_SECONDS, 0.1)


class Cluster:
    def __init__(self, hosts, url):
        self.hosts = hosts
        self.url = url
        self.primary, self.standby, self.spare = hosts

    def others(self, host):
        return [other for other in self.hosts if other is not host]

    def isolate(self, host):
        host.place.ignore(*(other.place for other in self.others(host)))
        for other in self.others(host):
            other.place.ignore(host.place)

    def heal(self):
        for host in self.hosts:
            host.place.ignore()

    def promote(self):
        """The old primary is left as it is. Commits wait until the spare is the new standby."""
        self.standby.postgres.promote()
        self.primary, self.standby, self.spare = self.standby, self.spare, self.primary
        self.standby.postgres.follow(self.primary.postgres)

    def make_whole(self):
        for host in self.hosts:
            host.start()
        for host in self.hosts:
            host.await_stores(self.hosts)
            host.await_processes()

    def logs(self):
        """Of all hosts, in order of time."""
        records = []
        for host in self.hosts:
            time = ""
            for line in host.broker.logs().splitlines():
                time = line[:24] if line[:4].isdigit() else time
                records.append((time, f"{host.name} {line}\n"))
        return "".join(line for _, line in sorted(records, key=lambda record: record[0]))


@contextmanager
def three_hosts(synchronous=True):
    with ExitStack() as stack:
        places = stack.enter_context(network("abc"))
        key_file = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "cluster.key"
        curve.create_key_file(key_file)
        servers = [Postgres(place.address, place.namespace) for place in places]
        for server in servers[1:]:
            stack.push(server)
        primary = stack.enter_context(servers[0])
        database = primary.create_database().rpartition("/")[2]
        primary.configure("wal_keep_size", "1GB")
        if synchronous:
            primary.configure("synchronous_standby_names", "standby")
        servers[1].follow(primary)
        addresses = ",".join(f"{server.host}:{server.port}" for server in servers)
        url = f"postgresql://{USER}@{addresses}/{database}"
        hosts = []
        for place, server in zip(places, servers, strict=True):
            hosts.append(Host(place, server, url, key_file))
            stack.callback(hosts[-1].broker.close)
            stack.callback(hosts[-1].broker.kill)  # Its database may be out of reach.
        yield Cluster(hosts, url)
