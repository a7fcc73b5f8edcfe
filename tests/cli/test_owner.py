"""The broker's own user cannot be locked out."""

import stat

from keepwhile.gateway import owner
from tests.harness.cli import Cli


def test_the_owner_needs_no_user_and_no_port_and_nobody_else_passes_for_the_owner(make_broker):
    broker = make_broker()
    cli = Cli(broker)
    cli.environ |= {"KEEPWHILE_URL": None, "KEEPWHILE_DATA_DIR": str(broker.data_dir)}
    cli("vhosts create shop")
    assert broker.http("GET", "/api/permissions/shop/guest").status == 200
    cli("users delete guest")
    assert broker.http("GET", "/api/overview").status == 401
    cli.fails(5, "users list --user guest --password guest")
    assert stat.S_IMODE(owner.find(broker.settings).parent.stat().st_mode) == 0o700

    cli("topics create orders")
    cli("publish orders hello")
    assert "hello" in cli("peek orders")
    cli("users set (owner) --tags administrator --new-password secret")
    namesake = ("(owner)", "secret")
    assert broker.http("GET", "/api/users", auth=namesake).status == 200
    assert broker.http("DELETE", "/api/queues/%2F/orders", auth=namesake).status == 401

    broker.restart(http_port=0)
    cli("vhosts create other")
    assert [user["name"] for user in cli.json("users list")] == ["(owner)"]
