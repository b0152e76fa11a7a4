import pytest
from playwright.sync_api import expect, sync_playwright

from tests.app.dashboard.browser_session import TIMEOUT_MS, BrowserSession
from tests.servers import require_binary

CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",  # Only loopback is reachable.
]


# The scope is the module, because Playwright runs an event loop that would break other tests.
@pytest.fixture(scope="module")
def browser():
    chromium = require_binary("chromium", "apt install chromium")
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)


@pytest.fixture
def open_browser(browser):
    """A function that returns a BrowserSession in a new browser context.

    A console error or an external request in any of the sessions fails the test.
    """
    sessions = []

    def create_session(api_client, **context_options):
        sessions.append(BrowserSession(browser.new_context(**context_options), api_client))
        return sessions[-1]

    yield create_session
    errors = [error for session in sessions for error in session.errors]
    for session in sessions:
        session.page.context.close()
    assert errors == []
