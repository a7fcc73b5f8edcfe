"""`python -m tests.gateway.console.screenshots FOLDER` pictures each page of a busy broker.

docs/console.png is its overview.png.
"""

import json
import math
import shutil
import sys
import threading
import time
from pathlib import Path

import pika
from playwright.sync_api import sync_playwright

from keepwhile.testing import Broker
from tests.harness.amqp091 import connect_pika
from tests.harness.http import Api

QUEUES = {
    "billing": {"x-queue-type": "quorum", "x-dead-letter-exchange": "dead"},
    "shipping": {},
    "emails": {"x-max-length": 2000, "x-overflow": "reject-publish"},
    "search-index": {},
    "audit-log": {"x-max-length": 50_000},
    "partner-webhooks": {},
    "dead-letters": {},
}
EXCHANGES = {"orders": "topic", "notify": "fanout", "dead": "fanout", "later": "x-delayed-message"}
BINDINGS = [
    ("orders", "q/billing", "order.paid"),
    ("orders", "q/shipping", "order.packed"),
    ("orders", "q/search-index", "product.*"),
    ("orders", "q/audit-log", "*.refunded"),
    ("orders", "e/notify", "order.shipped"),
    ("notify", "q/emails", ""),
    ("notify", "q/partner-webhooks", ""),
    ("later", "q/emails", "reminder"),
    ("dead", "q/dead-letters", ""),
]
PAGES = """
    topics topic?name=billing routing exchanges publish delayed trace?message_id=quote-5521 why
    connections mqtt bridges policies users vhosts definitions jobs
"""


def furnish(api):
    for name, arguments in QUEUES.items():
        api.put(f"/api/queues/~/{name}", {"arguments": arguments})
    for name, kind in EXCHANGES.items():
        arguments = {"x-delayed-type": "direct"} if name == "later" else {}
        api.put(f"/api/exchanges/~/{name}", {"type": kind, "arguments": arguments})
    for source, destination, key in BINDINGS:
        api.post(f"/api/bindings/~/e/{source}/{destination}", {"routing_key": key})
    for number in range(1, 6):
        delay = {"x-delay": number * 600_000}
        api.publish("reminder", f'{{"cart": {number}}}', exchange="later", headers=delay)
    for number in range(340):
        api.publish("order.shipped", f'{{"order": {number}}}', exchange="orders")
    api.post("/api/topics/~/partner-webhooks/fence", {"reason": "the partner is down"})


def trade(broker, stop):
    """Publishes in waves, to consumers that keep a steady pace."""
    with connect_pika(broker) as connection:
        channel, held, begun = connection.channel(), [], time.monotonic()
        channel.basic_qos(prefetch_count=120)
        for queue in ("billing", "shipping", "search-index"):
            channel.basic_consume(queue, lambda _c, method, *_: held.append(method.delivery_tag))
        keys = ["order.paid"] * 9 + ["order.packed"] * 6 + ["product.changed"] * 4
        keys.append("order.refunded")
        sent = 0
        while not stop.is_set():
            now = time.monotonic() - begun
            for _ in range(int(62 + 30 * math.sin(now / 4) + 14 * math.sin(now / 1.7))):
                sent += 1
                properties = pika.BasicProperties(message_id=f"ord-{sent}", delivery_mode=2)
                body = json.dumps({"order": sent, "cents": sent % 9000})
                channel.basic_publish("orders", keys[sent % len(keys)], body, properties)
            if settled := held[:64]:
                del held[:64]
                channel.basic_ack(settled[-1], multiple=True)
            connection.sleep(max(0.05 - (time.monotonic() - begun - now), 0.001))


def mishaps(api):
    api.try_publish("order.piad", exchange="orders", message_id="ord-71204")
    api.try_publish("order.shipped", exchange="orders", message_id="ord-71377")
    api.put("/api/queues/~/quotes", {"arguments": {"x-dead-letter-exchange": "dead"}})
    api.post("/api/traces/~/start", {"queue": "quotes"})
    api.publish("quotes", '{"sku": "A-113", "cents": 1999}', message_id="quote-5521")
    api.take("quotes", 1, "reject_requeue_false")


def main(folder, seconds=45):
    with Broker(gateways=4) as broker, sync_playwright() as playwright:
        furnish(api := Api(broker))
        trader = threading.Thread(target=trade, args=(broker, stop := threading.Event()))
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1360, "height": 940}, color_scheme="dark")
        page.on("pageerror", print)
        trader.start()
        try:
            page.goto(broker.http_url)
            page.get_by_label("User").fill("guest")
            page.get_by_label("Password").fill("guest")
            page.screenshot(path=folder / "login.png")
            page.keyboard.press("Enter")
            mishaps(api)
            page.wait_for_timeout(float(seconds) * 1000)
            page.screenshot(path=folder / "overview.png")
            page.emulate_media(color_scheme="light")
            for name in PAGES.split():
                page.goto(f"{broker.http_url}/#/{name}")
                page.wait_for_timeout(1200)
                page.screenshot(path=folder / f"{name.partition('?')[0]}.png", full_page=True)
        finally:
            stop.set()
            trader.join()


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
