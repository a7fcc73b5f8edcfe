"""The pages that an administrator would otherwise need the command line for."""

import json
from contextlib import ExitStack

import pytest

from tests.harness.http import Api
from tests.harness.mqtt import Clients
from tests.harness.support import eventually, unique

pytestmark = pytest.mark.long

expect = pytest.importorskip("playwright.sync_api").expect


def press_in_row(console, card, name, label):
    console.card(card).get_by_role("row", name=name).get_by_role("button", name=label).click()


def test_a_user_is_created_granted_changed_and_deleted(console, api):
    user = unique("user")
    console.open("users", filter=user)
    console.press("New user")
    console.refused("taken by another user", name="guest", password="stolen")
    console.press("New user")
    console.confirm(name=user, password="p")
    console.press("Grant")
    console.confirm(user=user, configure="", write="^own")
    press_in_row(console, "All users", user, "Edit")
    console.confirm(tags="management")
    theirs = Api(api.broker, api.vhost, (user, "p"))
    assert theirs.get("/api/rights/~?name=own")["named"] == ["write", "read"]

    console.card("Topic permissions").get_by_role("button", name="Grant").click()
    console.confirm(user=user, exchange="amq.topic", write="^eu")
    assert api.get(f"/api/topic-permissions/~/{user}")[0]["write"] == "^eu"
    press_in_row(console, "Permissions", user, "Remove")
    expect(console.dialog).to_contain_text(f"permissions of {user} in vhost {api.vhost}")
    console.confirm()
    api.refusal(404, "GET", f"/api/permissions/~/{user}")
    press_in_row(console, "All users", user, "Delete")
    console.confirm()
    api.refusal(404, "GET", f"/api/users/{user}")


def test_a_policy_moves_to_a_new_vhost_in_a_definitions_file(console, api, tmp_path):
    page, vhost = console.page, unique("vhost")
    console.open("policies")
    console.press("New policy")
    console.confirm(name="short", pattern="^q", definition='{"max-length": 5}')
    press_in_row(console, "Policies", "short", "Edit")
    console.confirm(priority="3")
    console.open("definitions")
    page.get_by_label("Export from").select_option(api.vhost)
    with page.expect_download() as download:
        console.press("Download")
    download.value.save_as(file := tmp_path / "definitions.json")
    assert [each["name"] for each in json.loads(file.read_text())["policies"]] == ["short"]

    console.open("vhosts")
    console.press("New vhost")
    console.confirm(name=vhost)
    expect(page.get_by_label("Virtual host")).to_have_value(vhost)
    console.open("definitions", vhost=vhost)
    page.get_by_label("File").set_input_files(file)
    page.get_by_label("Import into").select_option(vhost)
    console.press("Import")
    expect(console.card("Import")).to_contain_text("was imported")
    policy = api.get(f"/api/policies/{vhost}/short")
    assert (policy["priority"], policy["definition"]) == (3, {"max-length": 5})

    console.open("vhosts", filter=vhost)
    press_in_row(console, "All vhosts", vhost, "Delete")
    expect(console.dialog).to_contain_text("short")
    console.confirm()
    api.refusal(404, "GET", f"/api/vhosts/{vhost}")


def test_a_shovel_is_made_watched_and_removed(console, api):
    api.declare("from")
    api.declare("to")
    here = f"amqp:///{api.vhost}"
    value = {"src-uri": here, "src-queue": "from", "dest-uri": here, "dest-queue": "to"}
    console.open("bridges")
    console.press("New shovel")
    console.confirm(name="mover", value=json.dumps(value))
    api.publish("from", "m")
    expect(console.card("Links")).to_contain_text("running")
    assert eventually(lambda: api.peek("to")) == ["m"]
    console.press("Remove")
    expect(console.dialog).to_contain_text("shovel mover")
    console.confirm()
    assert api.get("/api/bridges/~") == []


def test_limits_and_operator_policies_are_set_and_lifted(console, api):
    console.open("vhosts")
    console.press("Set a limit")
    console.page.get_by_role("combobox", name="Limit").select_option("max-queues")
    console.confirm(value="0")
    assert api.status("PUT", "/api/queues/~/q", {}) >= 400
    press_in_row(console, "Limits", api.vhost, "Remove")
    console.confirm()
    api.declare("q")
    console.open("policies")
    console.press("New operator policy")
    console.confirm(name="cap", pattern=".*", definition='{"max-length": 1}')
    api.publish("q", "a", "b")
    assert api.peek("q") == ["b"]


def test_an_mqtt_session_and_a_retained_message_are_removed(console, broker):
    name = unique("sensor")
    with ExitStack() as stack:
        client = Clients(broker, stack).lasting(name)
        client.subscribe(f"{name}/in")
        client.publish(f"{name}/state", b"warm", retain=True)
        console.open("connections", vhost="/", filter=name)
        expect(console.card("All connections").locator("tbody tr")).to_contain_text([name])
    console.open("mqtt", vhost="/", filter=name, topics=f"{name}/#")
    for card, verb, shown in (
        ("Sessions", "Remove", "/in"),
        ("Retained messages", "Delete", "warm"),
    ):
        press_in_row(console, card, shown, verb)
        expect(console.dialog.get_by_role("heading")).to_contain_text(name)
        console.confirm()
        expect(console.card(card)).to_contain_text("No such")
