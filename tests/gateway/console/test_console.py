import re
from urllib.parse import quote

import pika
import pytest

from tests.gateway.console.conftest import Console
from tests.harness.http import Api, payloads
from tests.harness.support import eventually, unique

pytestmark = pytest.mark.long

expect = pytest.importorskip("playwright.sync_api").expect

HTML = """<u id="markup">é/?#%&'</u>"""
IN_PATH = quote(HTML, safe="")


def test_logging_in_and_out_with_few_rights(browser, api):
    api.put(f"/api/users/{(user := unique('user'))}", {"password": "pä:ss", "tags": "management"})
    api.put(f"/api/permissions/~/{user}", {"configure": "", "write": "", "read": ".*"})
    Api(api.broker).declare(hidden := unique("hidden"))
    console = Console(browser, api.broker)
    page = console.page
    console.log_in(user, "wrong")
    expect(page.get_by_role("alert")).to_be_visible()
    console.log_in(user, "pä:ss")
    expect(page.get_by_label("Virtual host")).to_have_value(api.vhost)
    expect(console.card("Queues")).to_contain_text("No queues yet")
    expect(page.locator(".tile", has_text="Queues").locator("strong")).to_have_text("0")
    expect(page.get_by_text(re.compile("^(Jobs|Processes)$"))).to_have_count(0)
    expect(page.get_by_role("alert")).to_have_count(0)

    api.declare("q")
    console.vhost = api.vhost
    console.open("topic", name="q")
    expect(page.locator(".heading").get_by_role("button")).to_have_text(["Purge"])
    expect(page.get_by_role("link", name="Publish")).to_have_count(0)

    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    console.press("Theme")
    page.reload()
    expect(page.get_by_role("navigation")).to_be_visible()
    expect(page.locator("body")).not_to_have_css("background-color", light)

    console.press("Log out")
    expect(page.get_by_label("Password")).to_be_visible()
    assert page.evaluate("[sessionStorage.length, location.hash]") == [0, ""]
    console.check()
    page.close()
    api.delete(f"/api/users/{user}")
    Api(api.broker).delete(f"/api/queues/~/{hidden}")


def test_the_overview_is_live(console, api):
    api.declare("q")
    console.open("overview")
    expect(console.card("Processes")).to_contain_text(re.compile("gateway-1.*scheduler-0.*store-0"))
    api.publish("q", *"abcdefg")
    expect(console.card("Messages a second")).to_contain_text(re.compile(r"In(0\.)?[1-9]"))
    expect(console.card("Queues")).to_contain_text("qACTIVE7")
    expect(console.card("Backlog").locator("path.line")).to_have_count(2)


def test_html_in_names_and_bodies_stays_text_on_every_page(console, api):
    delaying = {"type": "x-delayed-message", "arguments": {"x-delayed-type": "direct", HTML: HTML}}
    api.put(f"/api/exchanges/~/{IN_PATH}", delaying)
    api.put(f"/api/queues/~/{IN_PATH}", {"arguments": {HTML: HTML}})
    api.post(f"/api/bindings/~/e/{IN_PATH}/q/{IN_PATH}", {"routing_key": HTML})
    api.publish(HTML, HTML, message_id=HTML, headers={HTML: HTML})
    api.publish(HTML, HTML, exchange=IN_PATH, headers={"x-delay": 3_600_000})
    api.try_publish(HTML, exchange="amq.direct", message_id=HTML)
    parameters = pika.URLParameters(api.broker.amqp_url_for(api.vhost))
    parameters.client_properties = {"connection_name": HTML}
    with pika.BlockingConnection(parameters):
        console.open("connections", filter="markup")
        expect(console.card("All connections").locator("tbody tr")).to_have_count(1)
        for page, cards in {
            "overview": ["Queues", "Did not arrive"],
            "topics": ["All queues"],
            "exchanges": ["All exchanges"],
            "exchange": ["Bindings"],
            "delayed": ["Soonest first"],
            "routing": ["Bindings"],
            "why": ["Recent events"],
            "connections": ["All connections"],
            "topic": ["Messages", "Bindings", "Settings"],
        }.items():
            console.open(page, name=HTML)
            for title in cards:
                expect(console.card(title)).to_contain_text(HTML)
            assert console.page.locator("u").count() == 0
    console.press("Delete")
    expect(console.page.get_by_role("dialog").get_by_role("table").first).to_contain_text(HTML)
    assert console.page.locator("u").count() == 0
    console.confirm()
    api.refusal(404, "GET", f"/api/topics/~/{IN_PATH}")


def test_topics_are_paged_filtered_and_sorted_by_the_broker(console, api):
    api.post("/api/definitions/~", {"queues": [{"name": f"q{n:03}"} for n in range(120)]})
    api.publish("q077", "m")
    api.post("/api/topics/~/q003/fence")
    console.requests.clear()
    console.open("topics")
    listed = console.page.locator("tbody a")
    console.press("Next")
    expect(listed).to_have_text([f"q{n:03}" for n in range(50, 100)])
    console.press("Backlog")
    expect(listed.first).to_have_text("q077")
    console.page.get_by_label("State").select_option("FENCED")
    expect(listed).to_have_text(["q003"])
    console.page.get_by_label("State").select_option("")
    console.page.get_by_label("Filter by name").fill("119")
    expect(listed).to_have_text(["q119"])
    assert all("page_size=50" in url for url in console.requests if "/api/topics" in url)


def test_publishing_and_browsing_consume_nothing(console, api):
    api.declare("q")
    api.publish("q", *map(str, range(20)))
    console.open("publish", key="q")
    console.page.get_by_label("Body").fill("the 21st")
    console.page.get_by_label("Headers").fill('{"colour": "teal"}')
    console.press("Publish")
    expect(console.card("Message")).to_contain_text("was accepted")
    console.page.get_by_label("Routing key").fill("nowhere")
    console.press("Publish")
    expect(console.card("Message")).to_contain_text("was unroutable")
    console.page.get_by_text("Trace it").click()
    expect(console.card("Story").locator("tbody")).to_contain_text("nowhere")

    console.open("topic", name="q")
    console.press("Next")
    console.page.locator("summary", has_text="the 21st").click()
    expect(console.page.get_by_text("teal")).to_be_visible()
    assert [message["redelivered"] for message in api.take("q")] == [False] * 21


def test_a_topic_is_operated(console, api):
    console.open("topics")
    console.press("New queue")
    console.page.get_by_label("Type").select_option("log")
    console.confirm(name="log")
    console.press("Subscribe")
    console.confirm(name="reader")
    api.publish("log", "a", "b", "c")
    console.press("Skip")
    console.confirm(count="2")
    assert api.peek("log", "reader") == ["c"]
    console.press("Edit policy")
    console.confirm(policy='{"retention-ms": 60000}')
    expect(console.card("Settings")).to_contain_text("retention-ms=60000")
    console.press("Fence")
    console.confirm(reason="repairs")
    expect(console.page.get_by_text("FENCED: repairs", exact=True)).to_be_visible()
    console.press("Unfence")
    eventually(lambda: api.get("/api/topics/~/log")["state"] == "ACTIVE")


def test_a_subscription_named_like_a_parent_folder_never_costs_its_topic(console, api):
    api.put("/api/topics/~/log", {"type": "log"})
    api.put("/api/topics/~/log/subscriptions/%2E%2E")
    console.open("topic", name="log")
    console.press("Remove")
    console.page.get_by_role("dialog").get_by_role("button", name="Remove").click()
    expect(console.page.get_by_role("dialog")).to_contain_text("cannot address")
    assert len(api.get("/api/topics/~/log/subscriptions")) == 1


# The edges that run through a node, or through a label other than their own.
STRAYING = """() => {
  const boxes = [...document.querySelectorAll(".picture rect")];
  const inside = ({ x, y }, box) =>
    x > box.x + 1 && x < box.x + box.width - 1 && y > box.y && y < box.y + box.height;
  return [...document.querySelectorAll(".edge .way")].filter((way) => {
    const others = boxes.filter((box) => box.parentNode !== way.parentNode).map((b) => b.getBBox());
    const steps = Array.from({ length: way.getTotalLength() / 3 }, (_, index) => index * 3);
    return steps.some((step) => others.some((box) => inside(way.getPointAtLength(step), box)));
  }).map((way) => way.parentNode.textContent);
}"""


def test_the_picture_keeps_arrows_clear_and_each_condition_on_its_own(console, api):
    api.declare("q")
    api.put("/api/exchanges/~/a", {"type": "topic", "arguments": {"alternate-exchange": "h"}})
    api.put("/api/exchanges/~/b", {"type": "topic"})
    api.put("/api/exchanges/~/h", {"type": "headers"})
    keys = {"a/e/b": "on", "b/e/a": "back", "b/e/b": "loop", "a/q/q": "skip", "b/q/q": "x"}
    for ends, key in (*keys.items(), ("b/q/q", "y")):
        api.post(f"/api/bindings/~/e/{ends}", {"routing_key": key})
    api.post("/api/bindings/~/e/h/q/q", {"arguments": {"x-match": "any", "m": 1, "n": 2}})
    console.open("routing")
    for ends, lines in {
        "a to b": ["on"],
        "b to a": ["back"],
        "a to q": ["skip"],
        "b to q": ["x", "y"],
        "a to h": ["if nothing matches"],
        "h to q": ["m=1 or n=2"],
    }.items():
        expect(console.page.locator(".edge", has_text=ends).locator("text")).to_have_text(lines)
    assert console.page.evaluate(STRAYING) == []
    console.page.locator(".node.queue").click()
    expect(console.page.get_by_role("heading", level=1)).to_have_text("q")


def test_a_delayed_message_is_sent_early_and_a_job_is_run(console, api):
    api.declare("q")
    delaying = {"type": "x-delayed-message", "arguments": {"x-delayed-type": "fanout"}}
    api.put("/api/exchanges/~/later", delaying)
    api.post("/api/bindings/~/e/later/q/q")
    api.publish("", "m", exchange="later", headers={"x-delay": 3_600_000})
    console.open("delayed")
    console.press("Reschedule")
    console.confirm(seconds="0")
    assert eventually(lambda: payloads(api.take("q"))) == ["m"]
    console.open("jobs")
    console.press("Run now")
    expect(console.page.get_by_role("status")).to_contain_text("looked at")
    expect(console.card("Stores")).to_contain_text("store-0")


def test_very_many_topics_come_a_page_at_a_time(browser, make_broker):
    count, api = 50_000, Api(make_broker())
    queues = [{"name": f"q{number:05}"} for number in range(count)]
    bindings = [{"source": "amq.direct", "destination": each["name"]} for each in queues]
    api.post("/api/definitions/~", {"queues": queues, "bindings": bindings})
    api.publish("q31415", "x")
    console = Console(browser, api.broker)
    page, finished = console.page, []
    page.on("requestfinished", lambda request: finished.append(request))
    console.log_in("guest", "guest")
    page.get_by_role("navigation").wait_for()
    for name, parameters, card, text, rows in [
        ("overview", {}, "Queues", "First by name", None),
        ("topics", {}, "All queues", "of 50,000", 50),
        ("topics", {"page": 1000}, "All queues", "q49999", 50),
        ("topics", {"sort": "messages", "falling": 1}, "All queues", "q31415", 50),
        ("topics", {"filter": "q2718"}, "All queues", "q27189", 10),
        ("exchange", {"name": "amq.direct"}, "Bindings", "of 50,000", 50),
        ("routing", {}, "Bindings", "q00000", None),
    ]:
        console.open(name, **parameters)
        expect(console.card(card)).to_contain_text(text)
        if rows:
            expect(console.card(card).locator("tbody tr")).to_have_count(rows)
        assert page.locator("*").count() < 2000, name
        expect(page.get_by_role("alert")).to_have_count(0)
    answers = [request.response() for request in list(finished) if "/api/" in request.url]
    assert len(answers) >= 7
    assert [each.url for each in answers if not each.ok or len(each.body()) > 300_000] == []
    console.check()
    page.close()
