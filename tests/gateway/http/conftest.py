import pytest

from tests.harness.http import Api
from tests.harness.support import quick_hash, unique


@pytest.fixture
def make_user(api):
    """`make_user(tags, configure, write, read)` gives an `Api` that is logged in as a new user."""
    made = []

    def make(tags, *patterns):
        made.append(name := unique("user"))
        api.put(f"/api/users/{name}", {"password_hash": quick_hash("pässword"), "tags": tags})
        if patterns:
            rights = dict(zip(("configure", "write", "read"), patterns, strict=True))
            api.put(f"/api/permissions/~/{name}", rights)
        return Api(api.broker, api.vhost, (name, "pässword"))

    yield make
    for name in made:
        api.broker.http("DELETE", f"/api/users/{name}")
