"""A headless browser, for tests of pages."""

from contextlib import contextmanager

from playwright.sync_api import sync_playwright
from programs import program

FLAGS = """--disable-gpu --disable-quic --no-first-run --disable-sync
    --disable-background-networking --disable-component-update"""


@contextmanager
def chromium():
    path = program("chromium", "chromium-browser")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS.split())
