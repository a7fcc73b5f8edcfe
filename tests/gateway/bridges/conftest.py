"""Two vhosts of the shared broker stand for two brokers. A bridge reaches `there` by its port."""

import pytest

from tests.gateway.bridges.sites import Site
from tests.harness.support import unique


@pytest.fixture
def here(broker, vhost):
    start = len(broker.logs())
    yield Site(broker, vhost)
    assert "Traceback" not in broker.logs()[start:]


@pytest.fixture
def there(broker):
    name = unique("there")
    assert broker.http("PUT", f"/api/vhosts/{name}").status == 201
    yield Site(broker, name)
    broker.http("DELETE", f"/api/vhosts/{name}")
