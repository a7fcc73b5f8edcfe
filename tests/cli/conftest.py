import pytest

from tests.harness.cli import Cli


@pytest.fixture
def cli(broker, vhost):
    return Cli(broker, vhost)
