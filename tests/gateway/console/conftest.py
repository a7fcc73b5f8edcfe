import shutil
from urllib.parse import urlencode

import pytest

# Not UTC, so that a time read in the wrong zone shows.
ZONE = "Asia/Tokyo"


@pytest.fixture(scope="module")
def browser():
    """Not for the whole session: Playwright runs an event loop, which other tests would meet."""
    playwright = pytest.importorskip("playwright.sync_api")
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        pytest.skip("the console's tests need chromium on PATH")
    playwright.expect.set_options(timeout=20_000)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


class Console:
    """A browser tab, with all that it fetched and all that went wrong in it."""

    def __init__(self, browser, broker):
        self.url, self.vhost = broker.http_url, "/"
        self.page = browser.new_page(timezone_id=ZONE)
        self.dialog = self.page.get_by_role("dialog")
        self.faults, self.requests = [], []
        self.page.on("pageerror", lambda error: self.faults.append(str(error)))
        self.page.on("request", lambda request: self.requests.append(request.url))
        self.page.on("console", self._logged)
        self.page.goto(self.url)

    def _logged(self, message):
        is_refusal = (
            "Failed to load resource" in message.text and "/api/" in message.location["url"]
        )
        if message.type == "error" and not is_refusal:
            self.faults.append(message.text)

    def log_in(self, user, password):
        self.page.get_by_label("User").fill(user)
        self.page.get_by_label("Password").fill(password)
        self.page.keyboard.press("Enter")

    def open(self, page, /, **parameters):
        self.page.goto(f"{self.url}/#/{page}?{urlencode({'vhost': self.vhost, **parameters})}")

    def card(self, title):
        return self.page.get_by_role("region", name=title, exact=True)

    def press(self, label):
        self.page.get_by_role("button", name=label, exact=True).first.click()

    def _submit(self, fields):
        for name, value in fields.items():
            self.dialog.locator(f"[name={name}]").fill(value)
        self.dialog.locator("[type=submit]").press("Enter")

    def confirm(self, **fields):
        self._submit(fields)
        self.dialog.wait_for(state="detached")

    def refused(self, problem, **fields):
        self._submit(fields)
        self.dialog.get_by_role("alert").filter(has_text=problem).wait_for()
        self.press("Cancel")

    def check(self):
        faults, self.faults = self.faults, []
        assert faults == []
        assert all(url.removeprefix("blob:").startswith(self.url) for url in self.requests)


@pytest.fixture(scope="module")
def _logged_in(browser, broker):
    console = Console(browser, broker)
    console.log_in("guest", "guest")
    console.page.get_by_role("navigation").wait_for()
    return console


@pytest.fixture
def console(_logged_in, vhost):
    _logged_in.vhost = vhost
    yield _logged_in
    _logged_in.check()
