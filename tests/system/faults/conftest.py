from contextlib import ExitStack

import pytest

from tests.harness.steps import LeanBroker


@pytest.fixture
def make_broker():
    with ExitStack() as stack:

        def make(**settings):
            private = stack.enter_context(LeanBroker(**settings))
            stack.callback(lambda: print(private.logs()[-8000:]))  # Shown if the test failed.
            return private

        yield make


@pytest.fixture(scope="package")
def _shared_broker():
    with LeanBroker(cache_bytes="8MiB") as private:
        yield private


@pytest.fixture
def own_broker(_shared_broker):
    """Whole when a test begins, and shared by these tests, which may break it."""
    _shared_broker.start()
    return _shared_broker
