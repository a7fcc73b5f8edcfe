"""Real brokers for the tests. Prefer `broker` with a `vhost`: a private broker costs a second."""

import os
from contextlib import ExitStack, suppress

import hypothesis
import pika
import pytest

from keepwhile.gateway.contents import register_contents
from keepwhile.testing import Broker
from tests.harness.amqp091 import connect_pika
from tests.harness.http import Api
from tests.harness.support import unique

# Else each of the hundreds of processes that the tests start compiles the whole broker again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

# Else Proton loads all public authorities twice per connection, and aiohttp twice per gateway.
_USERS_ENVIRON = dict(os.environ)
os.environ["SSL_CERT_FILE"] = os.devnull

hypothesis.settings.register_profile(
    "repeatable",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("repeatable")

register_contents()

# The brokers that the running test can reach, and where their logs ended when it began.
_BROKERS = pytest.StashKey[dict[Broker, int]]()


@pytest.fixture(scope="session")
def broker():
    """One broker with two gateways for all tests of this worker. Do not stop or kill it."""
    with Broker(gateways=2) as shared:
        yield shared


@pytest.fixture
def vhost(broker):
    """The name of a fresh vhost on the shared broker, on which guest may do everything."""
    name = unique("vhost")
    created = broker.http("PUT", f"/api/vhosts/{name}")
    assert created.status == 201, created
    yield name
    broker.http("DELETE", f"/api/vhosts/{name}")


@pytest.fixture
def api(broker, vhost):
    """The HTTP API of the shared broker. In a path, `~` stands for this test's vhost."""
    return Api(broker, vhost)


@pytest.fixture
def channel(broker, vhost):
    """A pika channel in confirm mode, on this test's vhost."""
    connection = connect_pika(broker, vhost)
    confirming = connection.channel()
    confirming.confirm_delivery()
    yield confirming
    with suppress(pika.exceptions.AMQPError):  # The test may have had it closed.
        connection.close()


@pytest.fixture(scope="session")
def strict_broker():
    """A shared broker with tight limits, and with the switches that `broker` has the other way."""
    with Broker(
        message_bytes_max=1000,
        login_timeout_seconds=2,
        anonymous_user="",
        identify_as_rabbitmq=True,
        websocket_origins=["https://app.example"],
    ) as shared:
        shared.http("GET", "/api/whoami")  # So that no later login has to wait for a slow hash.
        yield shared


@pytest.fixture(scope="session")
def _spare_broker():
    with Broker() as shared:
        yield shared


@pytest.fixture
def spare_broker(_spare_broker, request):
    """A broker with an empty vhost `/`, which a test may kill, and whose clock it may move."""
    request.node.stash[_BROKERS][_spare_broker] = len(_spare_broker.logs())
    _spare_broker.start()
    assert _spare_broker.http("DELETE", "/api/vhosts/%2F").status == 204
    assert _spare_broker.http("PUT", "/api/vhosts/%2F").status == 201
    return _spare_broker


@pytest.fixture
def public_authorities(monkeypatch):
    """For a test that downloads."""
    monkeypatch.delenv("SSL_CERT_FILE")
    if "SSL_CERT_FILE" in _USERS_ENVIRON:
        monkeypatch.setenv("SSL_CERT_FILE", _USERS_ENVIRON["SSL_CERT_FILE"])


@pytest.fixture
def make_broker(request):
    """Start private brokers: `make_broker(**settings)`. They end with the test."""
    with ExitStack() as stack:

        def make(**settings):
            private = stack.enter_context(Broker(**settings))
            request.node.stash[_BROKERS][private] = 0
            return private

        yield make


@pytest.fixture(autouse=True)
def _blame_the_test_that_crashes_the_shared_broker(request):
    watched = request.node.stash[_BROKERS] = {}
    shared = request.getfixturevalue("broker") if "broker" in request.fixturenames else None
    if not isinstance(shared, Broker):
        yield
        return
    watched[shared] = len(shared.logs())
    before = shared.processes()
    yield
    if died := before.keys() - shared.processes().keys():
        log = shared.logs()[watched[shared] :]
        shared.start()
        pytest.fail(f"{', '.join(sorted(died))} of the shared broker died:\n{log}", pytrace=False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed:
        for watched, start in item.stash.get(_BROKERS, {}).items():
            report.sections.append(("Broker log", watched.logs()[start:][-8000:]))
    return report
