import asyncio
import math
import os
import random
import sys
import threading
import traceback

import pytest

from protocol.base.errors import (
    ConflictError,
    InvalidError,
    NotFoundError,
    QuotaError,
    RefusedError,
    UnavailableError,
)
from protocol.clients.hub import HuggingFaceHub
from protocol.clients.hub.attempts import MAX_THREADS
from tests.rig.hub import serve_hub

REPO = "ada/model"
LARGE = random.Random(0).randbytes(1 << 20)


@pytest.fixture
def seen():
    """The headers of every request that the server answered."""
    return []


@pytest.fixture
async def served(tmp_path, seen):
    async def note(request, _):
        seen.append(request.headers)

    async with serve_hub(
        tmp_path / "hub", lambda app: app.on_response_prepare.append(note)
    ) as both:
        yield both


@pytest.fixture
def faults(served):
    return served[0].faults


@pytest.fixture
def url(served):
    return served[1]


@pytest.fixture
async def hub(url):
    hub = HuggingFaceHub(url, "devnet-ada")
    await hub.create(REPO)
    return hub


async def test_what_is_committed_can_be_listed_read_and_downloaded(hub, url, tmp_path, capfd):
    (tmp_path / "weights").write_bytes(LARGE)
    files = {"README.md": b"# A card", "a/b.json": b"{}", "empty": b"", "second": LARGE[::-1]}
    commit = await hub.commit(REPO, {**files, "weights": tmp_path / "weights"}, "First")
    await hub.create(REPO)

    reader = HuggingFaceHub(url, None)
    assert await hub.whoami() == "ada"
    assert await reader.resolve(REPO) == commit
    for path, content in {**files, "weights": LARGE}.items():
        assert (await reader.files(REPO, commit)).get(path) == (
            None if "/" in path else len(content)
        )
        assert await reader.read(REPO, commit, path, len(content)) == content
        await reader.download(REPO, commit, path, tmp_path / "out" / "file", len(content))
        assert (tmp_path / "out" / "file").read_bytes() == content
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["file"]
    assert capfd.readouterr() == ("", "")


async def test_a_small_commit_costs_two_requests_and_a_read_one(hub, faults):
    before = faults.requests
    commit = await hub.commit(REPO, {"config.json": b"{}"}, "First")
    await hub.read(REPO, commit, "config.json", 100)
    assert faults.requests - before == 3


async def test_deleting_what_is_not_there_is_no_error(hub):
    await hub.commit(REPO, {"old": b"1", "kept": b"2"}, "First")
    commit = await hub.commit(REPO, {"new": LARGE}, "Second", delete=["old", "never"])
    assert set(await hub.files(REPO, commit)) == {"kept", "new"}
    assert await hub.commit(REPO, {}, "Nothing", delete=["never"]) == commit


async def test_a_stale_parent_is_a_conflict(hub, faults):
    first = await hub.commit(REPO, {"a": b"1"}, "First")
    await hub.commit(REPO, {"a": b"2"}, "Second", parent=first)
    faults.stale = True
    assert await hub.resolve(REPO) == first
    with pytest.raises(ConflictError):
        await hub.commit(REPO, {"a": b"3"}, "Third", parent=first)


async def test_whatever_is_missing_is_not_found(hub, tmp_path):
    head = await hub.resolve(REPO)
    for call in (
        hub.resolve("ada/other"),
        hub.resolve("not a/valid/name"),
        hub.resolve(REPO, "no-tag"),
        hub.files(REPO, "0" * 40),
        hub.read(REPO, head, "nothing", 10),
        hub.download(REPO, head, "nothing", tmp_path / "out" / "file", 10),
        hub.commit("ada/other", {"a": b"1"}, "First"),
    ):
        with pytest.raises(NotFoundError):
            await call
    assert not list((tmp_path / "out").iterdir())


async def test_a_file_over_the_limit_is_invalid_and_leaves_nothing(hub, tmp_path):
    commit = await hub.commit(REPO, {"large": LARGE}, "First")
    with pytest.raises(InvalidError):
        await hub.read(REPO, commit, "large", len(LARGE) - 1)
    with pytest.raises(InvalidError):
        await hub.download(REPO, commit, "large", tmp_path / "out" / "file", len(LARGE) - 1)
    assert not list((tmp_path / "out").iterdir())


async def test_a_cut_download_resumes(hub, faults, seen, tmp_path):
    commit = await hub.commit(REPO, {"large": LARGE}, "First")
    target = tmp_path / "out" / "file"
    faults.cut(300_001, times=2)
    for _ in range(2):
        with pytest.raises(UnavailableError):
            await hub.download(REPO, commit, "large", target, len(LARGE))
        assert not target.exists()
    await hub.download(REPO, commit, "large", target, len(LARGE))
    assert seen[-1]["Range"] == "bytes=600000-"
    assert target.read_bytes() == LARGE


async def test_a_partial_download_of_another_commit_is_dropped(hub, faults, tmp_path):
    first = await hub.commit(REPO, {"large": LARGE}, "First")
    second = await hub.commit(REPO, {"large": LARGE[::-1]}, "Second")
    target = tmp_path / "out" / "model.safetensors"
    faults.cut(1000)
    with pytest.raises(UnavailableError):
        await hub.download(REPO, first, "large", target, len(LARGE))
    await hub.download(REPO, second, "large", target, len(LARGE))
    assert target.read_bytes() == LARGE[::-1]
    assert list(target.parent.iterdir()) == [target]


async def test_a_tag_moves_and_pruning_takes_old_tags_a_few_at_a_time(hub):
    commits = [await hub.commit(REPO, {"a": bytes([n])}, f"Commit {n}") for n in range(3)]
    await hub.tag(REPO, commits[0], "run.9.0")
    await hub.tag(REPO, commits[1], "run.10.0")
    await hub.tag(REPO, commits[2], "run.10.0")
    assert await hub.prune(REPO, 4, 2) == 0
    assert await hub.resolve(REPO, "run.9.0") == commits[0]

    assert await hub.prune(REPO, 3, 2) == 2
    assert await hub.resolve(REPO, "run.10.0") == commits[2]
    with pytest.raises(NotFoundError):
        await hub.resolve(REPO, "run.9.0")

    assert await hub.prune(REPO, 3, 2) == 1
    assert await hub.read(REPO, await hub.resolve(REPO), "a", 1) == b"\2"
    for gone in ("run.10.0", *commits):
        with pytest.raises(NotFoundError):
            await hub.resolve(REPO, gone)


@pytest.mark.parametrize("step", ["/preupload/", "/batch", "PUT", "/commit/"])
@pytest.mark.parametrize(
    ("status", "kind", "wait"),
    [
        (403, RefusedError, None),
        (412, ConflictError, None),
        (429, UnavailableError, 17),
        (503, UnavailableError, None),
    ],
)
async def test_a_status_at_any_step_ends_the_attempt(hub, faults, step, status, kind, wait):
    faults.answer(status, retry_after=wait, match=step)
    with pytest.raises(UnavailableError) as caught:
        await hub.commit(REPO, {"large": LARGE}, "First")
    assert (type(caught.value), caught.value.retry_after) == (kind, wait)
    commit = await hub.commit(REPO, {"large": LARGE}, "First")
    assert await hub.files(REPO, commit) == {"large": len(LARGE)}


async def test_an_answer_of_the_wrong_shape_is_unavailable(hub, faults):
    faults.answer(200, times=math.inf)
    for call in (hub.whoami(), hub.resolve(REPO), hub.commit(REPO, {"a": b"1"}, "First")):
        with pytest.raises(UnavailableError):
            await call


async def test_a_refusal_names_the_cure_and_never_the_token(hub, url):
    for token in ("devnet-eve", "hf_" + "s3cr3t" * 5, "s3cr3t\nbroken"):
        with pytest.raises(UnavailableError) as caught:
            await HuggingFaceHub(url, token).commit(REPO, {"a": b"1"}, "First")
        shown = "".join(traceback.format_exception(caught.value))
        assert "s3cr3t" not in shown
        assert "devnet-eve" not in shown
        if "\n" not in token:
            assert caught.type is RefusedError
            assert "HF_TOKEN" in str(caught.value)


async def test_the_users_token_never_goes_to_another_endpoint(hub, url, seen, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_thisistherealone")
    commit = await hub.commit(REPO, {"large": LARGE}, "First")
    anonymous = HuggingFaceHub(url, None)
    await anonymous.read(REPO, await anonymous.resolve(REPO), "large", len(LARGE))
    await anonymous.files(REPO, commit)
    with pytest.raises(RefusedError):
        await anonymous.commit(REPO, {"other": LARGE}, "Second")
    assert {headers.get("Authorization") for headers in seen} == {None, "Bearer devnet-ada"}


async def test_a_hang_and_a_closed_port_are_unavailable(tmp_path):
    async with serve_hub(tmp_path) as (server, url):
        hub = HuggingFaceHub(url, "devnet-ada", patience=0.2)
        server.faults.hang(times=math.inf)
        for call in (hub.resolve(REPO), hub.commit(REPO, {"a": b"1"}, "First")):
            with pytest.raises(UnavailableError, match="Timeout"):
                await call
    with pytest.raises(UnavailableError):
        await hub.commit(REPO, {"a": b"1"}, "First")


async def test_cancelled_calls_neither_pile_up_threads_nor_go_on(hub, faults):
    def threads():
        return sum(thread.name == "hub" for thread in threading.enumerate())

    head = await hub.resolve(REPO)
    faults.hang(times=math.inf)
    before = faults.requests
    calls = [asyncio.create_task(hub.commit(REPO, {"a": b"1"}, "Late")) for _ in range(50)]
    async with asyncio.timeout(20):
        while faults.requests - before < MAX_THREADS:
            await asyncio.sleep(0.01)
        for call in calls:
            call.cancel()
        await asyncio.wait(calls)
        assert faults.requests - before == MAX_THREADS
        faults.clear()
        while threads():
            await asyncio.sleep(0.01)
    assert await hub.resolve(REPO) == head


async def test_uploads_need_no_xet_and_a_hung_one_does_not_delay_exit(hub, url, faults, tmp_path):
    script = f"""
import asyncio, sys
from protocol.clients.hub import HuggingFaceHub
async def main():
    hub = HuggingFaceHub("{url}", "devnet-ada", patience=600)
    await hub.commit("{REPO}", dict(a=b"a" * 500_000, b=b"b" * 500_000), "First")
    hung = asyncio.create_task(hub.commit("{REPO}", dict(c=b"c" * 600_000, d=b"d" * 600_000), "No"))
    await asyncio.to_thread(sys.stdin.read)
asyncio.run(main())
"""
    env = {name: value for name, value in os.environ.items() if name != "HF_HUB_DISABLE_XET"}
    faults.hang(match="PUT .*/600000", times=math.inf)
    pipe = asyncio.subprocess.PIPE
    child = await asyncio.create_subprocess_exec(
        sys.executable, "-c", script, stdin=pipe, stderr=pipe, env=env | {"HF_HOME": str(tmp_path)}
    )
    async with asyncio.timeout(60):
        while not faults.hanging and child.returncode is None:
            await asyncio.sleep(0.02)
        child.stdin.close()
        assert await child.stderr.read() == b""
        assert await child.wait() == 0
    assert set(await hub.files(REPO, await hub.resolve(REPO))) == {"a", "b"}


async def test_a_full_quota_is_named_and_only_a_squash_mends_it(hub, served):
    served[0].store.quota = 1.5 * len(LARGE)
    await hub.commit(REPO, {"old": LARGE}, "First")
    await hub.commit(REPO, {"small": b"1"}, "Second", delete=["old"])
    with pytest.raises(QuotaError, match="storage is full") as caught:
        await hub.commit(REPO, {"new": LARGE[::-1]}, "Third")
    assert "HF_TOKEN" not in str(caught.value)
    await hub.prune(REPO, 1, 1)
    await hub.commit(REPO, {"new": LARGE[::-1]}, "Third")


async def test_a_file_too_large_for_one_request_is_downloaded(hub, faults, tmp_path, monkeypatch):
    commit, target = await hub.commit(REPO, {"large": LARGE}, "First"), tmp_path / "large"
    monkeypatch.setattr("node.devnet.hub.reads.MAX_ANSWER_BYTES", 400_000)
    with pytest.raises(UnavailableError, match="too large for one request"):
        await hub.download(REPO, commit, "large", target, len(LARGE))
    monkeypatch.setattr("protocol.clients.hub.downloads.SEGMENT_BYTES", 400_000)
    await hub.download(REPO, commit, "large", target, len(LARGE))
    assert target.read_bytes() == LARGE


async def test_a_range_is_read_exactly_or_not_at_all(hub):
    commit = await hub.commit(REPO, {"large": LARGE}, "First")
    assert await hub.read_range(REPO, commit, "large", range(70, 900)) == LARGE[70:900]
    with pytest.raises(InvalidError, match="ends too soon"):
        await hub.read_range(REPO, commit, "large", range(len(LARGE) - 5, len(LARGE) + 5))


async def test_a_commit_may_take_longer_than_any_other_request(hub, url, faults):
    faults.delay(1.2, match="/commit/")
    await HuggingFaceHub(url, "devnet-ada", patience=1).commit(REPO, {"a": b"1"}, "First")


async def test_what_was_sent_ahead_is_not_sent_again_after_a_conflict(hub, faults, tmp_path):
    (tmp_path / "large").write_bytes(LARGE)
    files, stale = {"large": tmp_path / "large"}, await hub.resolve(REPO)
    await hub.upload(REPO, files)
    head = await hub.commit(REPO, {"a": b"1"}, "Meanwhile")
    faults.answer(503, match="/batch", times=math.inf)
    with pytest.raises(ConflictError):
        await hub.commit(REPO, files, "Stale", parent=stale)
    commit = await hub.commit(REPO, files, "Fresh", parent=head)
    assert await hub.read(REPO, commit, "large", len(LARGE)) == LARGE
