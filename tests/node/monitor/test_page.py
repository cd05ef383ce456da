"""The dashboard in a real browser."""

import asyncio
import copy
import itertools
import re
import shutil
from contextlib import AsyncExitStack, asynccontextmanager

import pytest

from node.monitor.dashboard import Dashboard
from node.monitor.feed import Feed
from node.system.backend import PRIVATE_NETWORK
from node.system.serving import bind, serving
from protocol.base.errors import UnavailableError
from protocol.commitments.head import Head
from protocol.messages import Amendment, Anchor
from protocol.state.archive import INDEX, Index
from protocol.state.block_times import BlockTimes
from tests.node.monitor.crowd import MARKUP, crowd
from tests.node.monitor.test_dashboard import CountingHub
from tests.node.monitor.test_guests import listed

playwright = pytest.importorskip("playwright.async_api")
expect = playwright.expect
expect.set_options(timeout=30_000)

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
DESKTOP, PHONE = {"width": 1360, "height": 900}, {"width": 375, "height": 740}
NOTHING = "\N{EN DASH}"

pytestmark = [pytest.mark.soak, pytest.mark.skipif(not CHROMIUM, reason="needs chromium")]


@asynccontextmanager
async def browsing(feed, viewport, guests=None):
    """Fails if the page logs an error, such as a breach of its CSP, or asks another host."""
    dashboard, errors, asked, port = Dashboard(), [], [], 0
    dashboard.feed, dashboard.guests = feed, guests
    async with AsyncExitStack() as server, playwright.async_playwright() as driver:

        async def start_server():
            listener = bind("127.0.0.1", port, "")
            return await server.enter_async_context(serving(dashboard.app(), listener))

        port = await start_server()
        browser = await driver.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu"])
        page = await browser.new_page(viewport=viewport, has_touch=viewport is PHONE)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: line.type == "error" and errors.append(line.text))
        page.on("request", lambda request: asked.append(request.url))
        await page.goto(f"http://127.0.0.1:{port}/")
        page.dashboard, page.start_server, page.stop_server = dashboard, start_server, server.aclose
        yield page
        await browser.close()
    assert not [error for error in errors if "net::ERR_" not in str(error)]
    assert all(url.startswith(f"http://127.0.0.1:{port}/") for url in asked)


def tile(page, name, part=".value"):
    return page.locator("#tiles div", has=page.get_by_text(name, exact=True)).locator(part)


async def crowded_feed(played):
    """Live, on a chain whose blocks take 48 s instead of 12."""
    feed = Feed(await crowd(played), reads_chain=False)
    await feed.refresh()
    clock, loop = feed.observer.clock, asyncio.get_running_loop()
    clock.times, now = BlockTimes(12), loop.time()
    with pytest.MonkeyPatch.context() as patch:
        for ago in (10, 0):
            patch.setattr("protocol.state.block_times._now", lambda ago=ago: now - 48 * ago)
            clock.times.answer(clock.block - ago)
    return feed


def square(page, uid, round):
    return page.locator(f'[data-uid="{uid}"][data-round="{round}"]')


@pytest.mark.parametrize("viewport", [DESKTOP, PHONE], ids=["desktop", "phone"])
async def test_256_uids_fit_and_a_click_gives_the_reason_as_text(played, viewport):
    feed = Feed(await crowd(played), reads_chain=False)
    await feed.refresh()
    async with browsing(feed, viewport) as page:
        await expect(page.locator("#grid tbody tr")).to_have_count(256)
        await expect(page.locator("#shares-title")).to_have_text("Pay the chain's weights")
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
        await expect(page.locator("#link")).to_have_text("Waiting for a block")
        await expect(tile(page, "Next boundary")).to_have_text(NOTHING)
        await expect(page.locator("#grid")).to_have_text("Not read yet.")
        await expect(page.locator("#shares")).to_have_text("Not read yet.")
        played.repo.head = newest
        await expect(square(page, 4, 5)).to_have_accessible_name("UID 4, round 5: FAIL")
        loss = played.world.report(5).held_out.loss
        await expect(page.locator("#loss-note")).to_contain_text(f"round 5: {loss:.4f}")
        await expect(page.locator("#shares li:not(.none)")).to_have_count(2)


def end(observer, _):
    observer.run.amendments = [Amendment(from_round=1, rounds=60)]


def stall(observer, _):
    observer.view.block = observer.clock.block = observer.run.round(64).end


def halt(observer, patch):
    later = asyncio.get_running_loop().time() + 3600
    patch.setattr("protocol.state.block_times._now", lambda: later)
    observer.clock.times.answer(observer.clock.block)


def cut_chain(observer, patch):
    observer.clock.times.ask()
    later = asyncio.get_running_loop().time() + 60
    patch.setattr("protocol.state.block_times._now", lambda: later)


def cut_hub(observer, _):
    observer.archive.hub = CountingHub(observer.archive.hub.world)
    observer.archive.hub.failure = UnavailableError("The Hub did not answer")
    observer.view.tracker.head = Head(Anchor(round=61, digest="0" * 64))


@pytest.mark.parametrize(
    ("fault", "label", "words", "counts_down"),
    [
        (end, "Ended", "ended after round 60", False),
        (stall, "Stalled", "4 rounds in a row were skipped", True),
        (halt, "Stopped", "stopped after round 60", False),
        (cut_chain, "Disconnected", "The chain does not answer", False),
        (cut_hub, "Out of date", "The Hub did not answer", True),
        (None, "Not connected", "node dashboard", False),
    ],
)
async def test_a_run_that_is_not_live_says_so_wherever_the_page_is_scrolled(
    played, monkeypatch, fault, label, words, counts_down
):
    monkeypatch.setattr("node.monitor.feed.HUB_PAUSE_BLOCKS", 0)
    monkeypatch.setattr(played, "run", copy.copy(played.run))
    feed = await crowded_feed(played)
    tokens = sum(each.tokens for each in feed.rounds[60].report.verdicts)
    async with browsing(feed, PHONE) as page:
        await expect(page.locator("#link")).to_have_text("Live")
        await expect(tile(page, "Next boundary")).to_have_text(f"{round(31 * 48 / 60)} min")
        await expect(tile(page, "Tokens a second")).to_have_text(f"{tokens / 46 / 48e3:.0f}K")
        await square(page, 7, 60).scroll_into_view_if_needed()
        if fault:
            fault(feed.observer, monkeypatch)
        else:
            await page.stop_server()
        await expect(page.locator("#link")).to_have_text(label)
        await expect(page.locator("#link")).not_to_be_in_viewport()
        await expect(page.locator("#state")).to_be_in_viewport(ratio=1)
        await expect(page.locator("#state")).to_contain_text(words)
        await expect(tile(page, "Tokens a second")).to_have_text(NOTHING)
        assert (await tile(page, "Next boundary").inner_text() != NOTHING) == counts_down


IS_UNCOVERED = """square => {
    const { x, y, width, height } = square.getBoundingClientRect();
    return document.elementFromPoint(x + width / 2, y + height / 2) === square;
}"""


@pytest.mark.parametrize("viewport", [DESKTOP, PHONE], ids=["desktop", "phone"])
async def test_a_verdict_never_covers_its_square_and_the_focus_stays_on_it(
    played, monkeypatch, viewport
):
    monkeypatch.setattr("node.monitor.feed.HUB_PAUSE_BLOCKS", 0)
    feed = await crowded_feed(played)
    async with browsing(feed, viewport) as page:
        for uid, leave in ((7, "Escape"), (255, "Close"), (130, "Escape")):
            chosen = square(page, uid, 60)
            await chosen.evaluate("square => square.scrollIntoView(false)")
            await chosen.click()
            await expect(page.locator("#detail h2")).to_have_text(f"UID {uid}, round 60")
            await expect(page.locator("#detail")).to_be_in_viewport(ratio=0.99)
            assert await chosen.evaluate(IS_UNCOVERED)
            if leave == "Close":
                await page.get_by_role("button", name="Close").click()
            else:
                await page.keyboard.press(leave)
            await expect(chosen).to_be_focused()
        played.republish(feed.rounds[60].report, "v0", round=61, disputes=(MARKUP,))
        played.newest[INDEX] = Index(round=61, judged=61).model_dump_json().encode()
        feed.observer.view.tracker.head = Head(Anchor(round=61, digest="0" * 64))
        await expect(page.locator("#alerts")).to_have_text(f"Round 61's seal is disputed: {MARKUP}")
        await expect(square(page, 130, 61)).to_be_attached()
        await expect(chosen).to_be_focused()


async def test_a_miner_finds_its_share_among_256_by_whatever_the_page_calls_it(played):
    feed = await crowded_feed(played)
    report = feed.rounds[60].report
    uid = max(report.shares)
    hotkey, share = report.verdicts[uid].hotkey, f"{report.shares[uid]:.2%}"
    async with browsing(feed, DESKTOP) as page:
        for text in (f"UID {uid}", f"uid{uid}", f"{hotkey[:8]}…", f"{hotkey[:6]}...{hotkey[-4:]}"):
            await page.get_by_role("searchbox").fill("")
            await expect(page.locator("#grid tbody tr")).to_have_count(256)
            await page.get_by_role("searchbox").fill(text)
            await expect(page.locator("#grid tbody th")).to_have_text([str(uid)])
            await expect(page.locator("#found")).to_contain_text(
                f"UID {uid} has {share} of the pay"
            )
            await expect(page.locator("#shares li")).to_have_text([f"UID {uid}{share}"])


async def hosts_feed(played):
    played.run.network = PRIVATE_NETWORK
    feed = Feed(await played.observer(), reads_chain=False)
    await feed.refresh()
    return feed


@pytest.mark.parametrize("viewport", [DESKTOP, PHONE], ids=["desktop", "phone"])
async def test_a_hosts_page_and_its_search_name_every_guest(played, viewport):
    async with browsing(await hosts_feed(played), viewport, lambda: listed(played)) as page:
        rows, search = page.locator("#shares li"), page.get_by_role("searchbox")
        await expect(rows.filter(has_text="ada")).to_have_text(re.compile(r"training.*tokens.*%"))
        await expect(rows.filter(has_text="linus")).to_have_text("linushas not joined")
        await square(page, 4, 5).click()
        await expect(page.locator("#detail h2")).to_have_text("mallory, round 5")
        await expect(page.locator("#detail .status")).to_have_text("FAIL")
        assert not re.search("subnet|chain|Hub|[Pp]ay", await page.locator("body").inner_text())
        assert await page.evaluate("document.documentElement.scrollWidth") <= viewport["width"]
        await search.fill(" Grace")
        await expect(page.locator("#grid tbody th")).to_have_text(["grace"])
        await expect(page.locator("#detail h2")).to_have_text("grace, round 5")
        await expect(search).to_be_focused()
        await page.get_by_role("combobox").select_option("failed")
        await expect(page.locator("#grid")).to_contain_text("the search and the filter")
        await expect(page.locator("#detail")).to_be_hidden()
        await search.fill("linus")
        await expect(page.locator("#found")).to_have_text("linus is invited, and has not joined.")


async def test_the_loss_says_which_round_it_is_from(played):
    played.republish(measured := played.world.report(5), "v0", held_out=None)
    async with browsing(Feed(await played.observer(), reads_chain=False), DESKTOP) as page:
        note = tile(page, "Held-out loss", ".note")
        await expect(note).to_have_text("in round 4; none measured since")
        played.republish(measured, "v0")
        del played.newest["rounds/4/verdicts.json"]
        await page.stop_server()
        await expect(page.locator("#link")).to_have_text("Not connected")
        page.dashboard.feed = Feed(await played.observer(), reads_chain=False)
        await page.start_server()
        await expect(note).to_have_text(re.compile(r"in round 5, (up|down) \S+ since round 2"))


async def test_the_verdict_follows_a_lost_connection_and_a_reload(played):
    async with browsing(await crowded_feed(played), PHONE) as page:
        await square(page, 7, 60).tap()
        await expect(page.locator("#detail .reason")).to_contain_text(MARKUP)
        assert (await square(page, 7, 60).bounding_box())["width"] >= 40
        await page.stop_server()
        await square(page, 3, 59).tap()
        await expect(page.locator("#detail")).to_contain_text("cannot be read now")
        feed, page.dashboard.feed = page.dashboard.feed, None
        await page.start_server()
        await expect(page.locator("#link")).to_have_text("Starting")
        await expect(tile(page, "Tokens a second")).to_have_text(NOTHING)
        page.dashboard.feed = feed
        reason = feed.rounds[59].report.verdicts[3].reason
        for _ in range(2):
            await expect(page.locator("#detail h2")).to_have_text("UID 3, round 59")
            await expect(page.locator("#detail .reason")).to_have_text(reason)
            await expect(page.locator("#detail")).to_be_in_viewport(ratio=1)
            await expect(square(page, 3, 59)).to_be_focused()
            await page.reload()


async def test_a_server_that_hangs_is_noticed_and_the_schedule_shows_every_phase(played):
    feed = await crowded_feed(played)
    feed.observer.clock.block = played.run.boundary(61) - 1
    async with browsing(feed, DESKTOP) as page:
        await expect(tile(page, "Next boundary", ".note")).to_have_text("in 1 block")
        spans = [await span.bounding_box() for span in await page.locator(".span").all()]
        await expect(page.locator(".span").first).to_have_text("Announce")
        assert all(a["x"] + a["width"] < b["x"] + 1 for a, b in itertools.pairwise(spans))
        await page.route("**/api/now", lambda route: None)
        await expect(page.locator("#link")).to_have_text("Not connected")
