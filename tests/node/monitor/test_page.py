"""The dashboard in a real browser."""

import shutil
from contextlib import asynccontextmanager

import pytest

from node.monitor.dashboard import Dashboard
from node.monitor.feed import Feed
from node.system.serving import bind, serving
from tests.node.monitor.crowd import MARKUP, crowd

playwright = pytest.importorskip("playwright.async_api")
expect = playwright.expect
expect.set_options(timeout=30_000)

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
DESKTOP, PHONE = {"width": 1360, "height": 900}, {"width": 375, "height": 740}

pytestmark = [pytest.mark.soak, pytest.mark.skipif(not CHROMIUM, reason="needs chromium")]


@asynccontextmanager
async def browsing(feed, viewport):
    """Fails if the page logs an error, such as a breach of its CSP, or asks another host."""
    dashboard, errors, asked = Dashboard(), [], []
    dashboard.feed = feed
    async with (
        serving(dashboard.app(), bind("127.0.0.1", 0, "")) as port,
        playwright.async_playwright() as driver,
    ):
        browser = await driver.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu"])
        page = await browser.new_page(viewport=viewport)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: line.type == "error" and errors.append(line.text))
        page.on("request", lambda request: asked.append(request.url))
        await page.goto(f"http://127.0.0.1:{port}/")
        yield page
        await browser.close()
    assert not errors
    assert all(url.startswith(f"http://127.0.0.1:{port}/") for url in asked)


def square(page, uid, round):
    return page.locator(f'[data-uid="{uid}"][data-round="{round}"]')


@pytest.mark.parametrize("viewport", [DESKTOP, PHONE], ids=["desktop", "phone"])
async def test_256_uids_fit_and_a_click_gives_the_reason_as_text(played, viewport):
    feed = Feed(await crowd(played), reads_chain=False)
    await feed.refresh()
    async with browsing(feed, viewport) as page:
        await expect(page.locator("#grid tbody tr")).to_have_count(256)
        root = page.locator("html")
        assert await root.evaluate("root => root.scrollWidth") <= viewport["width"]
        await square(page, 7, 60).click()
        await expect(page.locator("#detail .reason")).to_contain_text(MARKUP)
        await expect(page.locator("#detail img, #detail b")).to_have_count(0)
        await page.keyboard.press("ArrowLeft")
        await expect(page.locator("#detail h2")).to_have_text("UID 7, round 59")
        await page.keyboard.press("Escape")
        await expect(page.locator("#detail")).to_be_hidden()
        await page.get_by_role("button", name="Earlier").click()
        await expect(square(page, 7, 60)).to_have_count(0)
        await page.get_by_role("searchbox").fill("200")
        await expect(page.locator("#grid tbody th")).to_have_text(["200"])


async def test_a_new_round_appears_without_a_reload(played):
    observer, newest = await played.observer(), played.repo.head
    observer.clock.block_seconds = 0.1
    played.repo.head = played.repo.tags["sim.0.0"]
    async with browsing(Feed(observer, reads_chain=False), DESKTOP) as page:
        await expect(page.locator("#link")).to_have_text("Live")
        await expect(page.locator("#grid")).to_have_text("No round has been judged yet.")
        played.repo.head = newest
        await expect(square(page, 4, 5)).to_have_accessible_name("UID 4, round 5: FAIL")
        loss = played.world.report(5).held_out.loss
        await expect(page.locator("#loss-note")).to_contain_text(f"round 5: {loss:.4f}")
        await expect(page.locator("#weights li:not(.unpaid)")).to_have_count(2)
