"""The console destroys only what was meant, and says only what happened."""

import base64
import re
from datetime import datetime
from zoneinfo import ZoneInfo

import pika
import pytest

from tests.gateway.console.conftest import ZONE
from tests.harness.support import eventually

pytestmark = pytest.mark.long

expect = pytest.importorskip("playwright.sync_api").expect

HUGE = 1234567890123456789


def test_64_bit_values_are_shown_and_sent_exactly(console, api):
    api.declare("q", max_priority=3)
    api.publish("q", *map(str, range(30)), priority=1, headers={"id": HUGE})
    position = api.get("/api/topics/~/q/peek?count=30")[14]["position"]
    assert float(position) != position
    console.open("topic", name="q")
    console.page.locator("summary", has_text=f"#{position}").click()
    expect(console.page.locator("details[open]")).to_contain_text(str(HUGE))
    console.press("Seek")
    expect(console.dialog).to_contain_text("subscription default of q")
    console.confirm(place=str(position))
    assert api.peek("q", "default") == [str(number) for number in range(14, 30)]
    # The list follows the queue, but keeps the message that is open.
    expect(console.page.locator("summary").first).to_contain_text(f"#{position}")
    api.take("q")
    expect(console.page.locator("summary")).to_have_text([re.compile(f"#{position}")])

    api.declare("other")
    console.open("publish", key="other")
    console.page.get_by_label("Headers").fill(f'{{"id": {HUGE}}}')
    console.press("Publish")
    assert eventually(lambda: api.take("other"))[0]["properties"]["headers"] == {"id": HUGE}


def test_a_row_stays_under_the_pointer_and_its_dialog_names_it(console, api):
    delaying = {"type": "x-delayed-message", "arguments": {"x-delayed-type": "fanout"}}
    api.put("/api/exchanges/~/later", delaying)
    for hours, name in enumerate(("early", "meant", "wanted"), 1):
        delay = {"x-delay": hours * 3_600_000}
        api.publish("", name, exchange="later", message_id=name, headers=delay)
    delayed, page = "/api/exchanges/~/later/delayed", console.page
    console.open("delayed")
    page.get_by_role("row", name="meant").get_by_role("button", name="Discard").hover()
    api.put(f"{delayed}/{api.get(delayed)['items'][0]['id']}", {"delay_ms": 0})
    expect(console.card("Soonest first")).to_contain_text("2 messages in all")
    page.mouse.down()
    page.mouse.up()
    expect(console.dialog.get_by_role("heading")).to_have_text("Discard message meant?")
    console.confirm()
    assert [each["payload"] for each in api.get(delayed)["items"]] == ["wanted"]

    page.mouse.move(0, 0)
    expect(page.locator("tbody tr")).to_have_count(1)
    console.press("Reschedule")
    console.refused("must be a whole number", seconds=" ")
    page.get_by_label("Value to find").fill("another")
    expect(console.card("Soonest first")).to_contain_text("No such message")
    assert api.get(delayed)["total_count"] == 1


def test_previews_and_answers_are_true(console, api):
    api.declare("q")
    api.put("/api/topics/~/q/subscriptions/audit")
    api.put("/api/topics/~/s", {"type": "stream"})
    api.publish("q", *"abc")
    api.post("/api/topics/~/q/subscriptions/audit/skip", {"count": 1})
    console.open("topics")
    console.press("New queue")
    console.refused("taken by another topic of type stream", name="s")
    console.press("New queue")
    console.refused("must not begin or end with a space", name=" ")

    console.open("topic", name="q")
    for verb in ("Purge", "Delete"):
        console.press(verb)
        for row in ("subscription default 3 0", "subscription audit 2 0"):
            expect(console.dialog.get_by_role("row", name=row)).to_be_visible()
        console.press("Cancel")
    console.press("Subscribe")
    console.refused("taken by another subscription", name="audit")
    console.press("Edit policy")
    console.refused(
        re.compile(r"^[^`$]*must be a whole number[^`$]*$"), policy='{"max-length": "x"}'
    )

    api.delete("/api/topics/~/q/subscriptions/audit")
    expect(console.card("Subscriptions")).not_to_contain_text("audit")
    console.press("Remove")
    expect(console.dialog).to_contain_text("3 messages stays in the queue")
    expect(console.dialog).to_contain_text("creates it again")
    console.confirm()
    assert [each["payload"] for each in api.take("q")] == ["a", "b", "c"]
    assert [each["name"] for each in api.get("/api/topics/~/q/subscriptions")] == ["default"]

    api.delete("/api/topics/~/q")
    expect(console.page.locator(".heading .badge")).to_have_text("gone")
    expect(console.page.get_by_role("button", name="Delete")).to_have_count(0)


def test_a_publish_tells_who_took_it_and_who_refused(console, api):
    api.declare("full", max_length=0, overflow="reject-publish")
    for name, key in (("full", "eu.*"), ("roomy", "eu.*"), ("other", "us.*")):
        if name != "full":
            api.declare(name)
        api.post(f"/api/bindings/~/e/amq.topic/q/{name}", {"routing_key": key})
    console.open("publish", exchange="amq.topic", key="eu.1")
    console.press("Try the route")
    card = console.card("Message")
    expect(card).to_contain_text("It would reach full, roomy.")
    expect(card.get_by_role("row", name="us.*")).not_to_contain_text("matched")
    console.press("Publish")
    expect(card).to_contain_text("was refused by full (full). It was taken by roomy.")
    (message,) = api.take("roomy")
    expect(card).to_contain_text(message["properties"]["message_id"])


def test_times_are_read_in_the_zone_that_is_shown(console, api):
    api.declare("q")
    console.open("topic", name="q")
    expect(console.page.get_by_role("complementary")).to_contain_text(ZONE)
    midnight_ms = datetime(2026, 12, 26, tzinfo=ZoneInfo(ZONE)).timestamp() * 1000
    for typed in ("2026-12-26", "2026-12-26 00:00", "2026-12-25T15:00Z"):
        console.press("Seek")
        with console.page.expect_request("**/seek") as sent:
            console.confirm(place=typed)
        assert sent.value.post_data_json == {"time_ms": midnight_ms}
    console.press("Seek")
    console.refused("The position must be", place="2026-02-31")


def test_messages_are_paged_once_each_and_binary_ones_shown_in_hex(console, api):
    api.declare("q", max_priority=3)
    for number in range(44):
        api.publish("q", f"m{number}", priority=number % 3)
    binary = {"payload": base64.b64encode(b"\xff\x00AB").decode(), "payload_encoding": "base64"}
    body = {"routing_key": "q", "properties": {"message_id": "raw"}, **binary}
    api.post("/api/exchanges/~/amq.default/publish", body)
    console.open("topic", name="q")
    positions, seen = console.page.locator("summary > :first-child"), []
    for count in (20, 20, 5):
        if seen:
            console.press("Next")
            expect(positions.first).not_to_have_text(seen[-20])
        expect(positions).to_have_count(count)
        seen += positions.all_inner_texts()
    assert len(set(seen)) == 45
    console.page.get_by_label("Value to find").fill("raw")
    expect(positions).to_have_count(1)
    expect(console.page.locator("pre")).to_have_text(re.compile(r"0000  ff 00 41 42 +\.\.AB"))


def test_a_long_name_leaves_the_buttons_in_view(console, api):
    name = "w" * 250
    api.declare(name)
    api.put(f"/api/topics/~/{name}/subscriptions/{name}")
    api.post(f"/api/bindings/~/e/amq.direct/q/{name}", {"routing_key": name})
    console.open("topic", name=name)
    for label in ("Delete", "Remove", "Unbind"):
        box = console.page.get_by_role("button", name=label).last.bounding_box()
        assert 0 < box["x"] < console.page.viewport_size["width"] - box["width"], label


def test_a_traced_message_has_a_story(console, api):
    api.declare("q")
    console.open("trace")
    console.press("Start a trace")
    console.confirm(name="q")
    api.publish("q", "done", "waits", headers={"task": HUGE})
    api.take("q", 1)
    console.page.get_by_label("Find by").select_option("header")
    console.page.get_by_label("Value to find").fill(f"task={HUGE}")
    story = console.card("Story")
    for state in ("delivered", "acknowledged", "waiting"):
        expect(story.locator(".badge", has_text=state)).to_have_count(1)
    expect(story).to_contain_text(ZONE)
    console.press("Stop")
    expect(console.card("Traces")).to_contain_text("ended")


def test_rejections_are_counted_paged_and_searched(console, api, channel):
    for number in range(60):
        properties = pika.BasicProperties(message_id=f"id-{number}-")
        channel.basic_publish("amq.direct", f"key-{number}-", b"", properties)
    channel.queue_declare("all-sent")
    console.open("why")
    expect(console.page.locator(".tile", has_text="Unroutable")).to_contain_text("60")
    rows = console.page.locator("tbody tr")
    expect(rows).to_have_count(50)
    console.press("Next")
    expect(rows).to_have_count(10)
    console.page.get_by_label("Id, key, name or cause").fill("id-17-")
    expect(rows).to_have_text([re.compile("id-17-.*key-17-")])
