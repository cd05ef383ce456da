"""The host as a chain and as a Hub."""

import asyncio
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from node.host import files
from node.host.mirror import Mirror
from node.host.serving import ledger_path, open_own_run
from node.system.settings import RoleName
from protocol.base.errors import (
    ConflictError,
    InvalidError,
    NotFoundError,
    NotSentError,
    OperatorError,
    QuotaError,
    RefusedError,
)
from protocol.base.interfaces import Written
from protocol.clients.hub import HuggingFaceHub
from protocol.messages import Amendment
from protocol.state.archive import Archive, Index
from tests.node.host.hosted import REPO, chain_of, hosted_in, hotkey_of
from tests.protocol.runs import run_of
from tests.rig.hub import serve_hub

MB = 10**6


async def run_repo(hosted):
    hub = (await hosted.owner()).hub(None)
    await hub.create(REPO)
    return hub


async def test_blocks_wait_for_the_first_miner_and_keep_the_order_of_writes(tmp_path):
    async with hosted_in(tmp_path) as hosted:
        owner, guest = await chain_of(await hosted.owner()), await hosted.guest("ada")
        chain, hotkey = await chain_of(guest), await hotkey_of(guest)
        before = await chain.finalized_block()
        await owner.commit(b"pin")
        assert [await chain.finalized_block() for _ in range(2)] == [before + 1] * 2

        await chain.commit(b"\x00\xff")
        while await chain.finalized_block() < before + 5:
            pass

        owners = (await chain.rules()).owner
        assert await chain.commitments(before + 5, [hotkey, owners]) == {
            owners: Written(before + 1, b"pin"),
            hotkey: Written(before + 2, b"\x00\xff"),
        }
        assert await chain.commitments(before + 1, [hotkey]) == {}
        with pytest.raises(NotFoundError):
            await chain.block_hash(10**6)
        with pytest.raises(RefusedError, match="no validator permit"):
            await chain.set_weights({0: 1.0})


async def test_a_restart_takes_back_no_block_and_no_write(tmp_path):
    async with hosted_in(tmp_path) as hosted:
        guest = await hosted.guest("ada")
        chain, hotkey = await chain_of(guest), await hotkey_of(guest)
        await chain.commit(b"address")
        written = await chain.finalized_block()
        while (seen := await chain.finalized_block()) < written + 5:
            pass
        its_hash = await chain.block_hash(seen)

        await hosted.stop()
        with pytest.raises(NotSentError):
            await chain.commit(b"lost")
        await hosted.start()

        assert hosted.server.chain.block >= seen
        assert await chain.block_hash(seen) == its_hash
        assert (await chain.commitments(seen, [hotkey]))[hotkey].data == b"address"


async def test_all_that_the_host_keeps_is_flushed_with_its_folder(tmp_path, monkeypatch):
    flushed, fsync = set(), os.fsync

    def note(descriptor):
        path = Path(f"/proc/self/fd/{descriptor}").resolve()
        if path.is_dir():
            flushed.update(("entry", each, each.stat().st_ino) for each in path.iterdir())
        else:
            flushed.add(("content", path.stat().st_ino, path.read_bytes()))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", note)
    async with hosted_in(tmp_path) as hosted:
        hub, chain = await run_repo(hosted), await chain_of(await hosted.guest("ada"))
        await hub.tag(REPO, await hub.commit(REPO, {"a/b": b"data"}, "Add"), "run.0.0")
        await chain.commit(b"address")

    kept = [path for path in hosted.home.host.rglob("*") if path.suffix != ".lock"]
    assert {"ledger.json", "members.json", "tls.pem", "refs.json"} <= {path.name for path in kept}
    for path in (hosted.home.host, *kept):
        assert ("entry", path, path.stat().st_ino) in flushed
        assert path.is_dir() or ("content", path.stat().st_ino, path.read_bytes()) in flushed


@pytest.mark.parametrize("name", ["ledger.json", "host.json", "tls.pem"])
async def test_a_damaged_file_stops_the_host_and_is_left_as_it_is(tmp_path, name):
    async with hosted_in(tmp_path) as hosted:
        await hosted.stop()
        path = ledger_path(hosted.home).with_name(name)
        path.write_bytes(cut := path.read_bytes()[:50])
        with pytest.raises(OperatorError, match=f"{name}.*backup"):
            await hosted.start()
        assert path.read_bytes() == cut


async def test_a_host_that_has_lost_its_keys_does_not_start_over_on_top_of_its_run(tmp_path):
    async with hosted_in(tmp_path) as hosted:
        await hosted.stop()
        (hosted.home.host / "host.json").unlink()
        with pytest.raises(OperatorError, match="has lost its host"):
            await hosted.start()


async def test_files_come_back_whole_in_ranges_and_within_their_limit(tmp_path):
    content = os.urandom(3 * MB)
    (source := tmp_path / "weights").write_bytes(content)
    async with hosted_in(tmp_path) as hosted:
        hub, reader = await run_repo(hosted), (await hosted.guest("ada")).hub(None)
        first = await hub.commit(REPO, {"w": source, "x/y z&.json": b"1", "empty": b""}, "Add")
        await hub.tag(REPO, first, "run.0.0")
        second = await hub.commit(REPO, {}, "Drop", delete=["w", "absent"], parent=first)

        assert await reader.resolve(REPO) == second
        assert await reader.resolve(REPO, "run.0.0") == first
        assert await reader.files(REPO, first) == {"w": 3 * MB, "empty": 0}
        assert await reader.read(REPO, first, "x/y z&.json", 1) == b"1"
        assert await reader.read_range(REPO, first, "w", range(5, 900)) == content[5:900]
        for name, wanted in (("w", content), ("empty", b"")):
            await reader.download(REPO, first, name, tmp_path / "out" / name, 3 * MB)
            assert (tmp_path / "out" / name).read_bytes() == wanted
        with pytest.raises(InvalidError, match="over its limit"):
            await reader.read(REPO, first, "w", MB)
        with pytest.raises(NotFoundError):
            await reader.read(REPO, second, "w", MB)
        with pytest.raises(ConflictError):
            await hub.commit(REPO, {"late": b""}, "Late", parent=first)


async def test_a_download_that_was_cut_off_resumes(tmp_path):
    content, to = os.urandom(MB), tmp_path / "out" / "w"
    async with hosted_in(tmp_path) as hosted:
        hub = await run_repo(hosted)
        commit = await hub.commit(REPO, {"w": content}, "Add")
        with pytest.raises(InvalidError):
            await hub.download(REPO, commit, "w", to, 1)
        (draft,) = to.parent.iterdir()
        draft.write_bytes(b"kept" + content[4:1000])

        await hub.download(REPO, commit, "w", to, MB)

    assert to.read_bytes() == b"kept" + content[4:]
    assert list(to.parent.iterdir()) == [to]


async def test_a_guest_writes_one_repo_of_its_own_within_a_quota(tmp_path, monkeypatch):
    monkeypatch.setitem(files.QUOTAS, RoleName.MINER, MB)
    async with hosted_in(tmp_path) as hosted:
        await run_repo(hosted)
        guest = await hosted.guest("ada")
        hub, folder = guest.hub(None), hosted.home.host / "repos"
        for attempt in (hub.create("bob/run"), hub.commit(REPO, {"run.yaml": b""}, "Replace")):
            with pytest.raises(RefusedError, match="ada may write only"):
                await attempt
        with pytest.raises(RefusedError, match="Invalid repo name"):
            await hub.create("ada/../../x")
        await hub.create("ada/first")
        await hub.create("ada/second")
        await hub.commit("ada/second", {"a": os.urandom(MB // 2)}, "Fits")
        with pytest.raises(QuotaError):
            await hub.commit("ada/second", {"b": os.urandom(MB // 2)}, "Does not")
        assert [path.name for path in (folder / "ada").iterdir()] == ["second"]

        hotkey = await hotkey_of(guest)
        hosted.server.files.coordinators = lambda: [hotkey]
        await hub.commit(REPO, {"big": os.urandom(2 * MB)}, "As a coordinator")


async def test_the_runs_history_stays_within_its_share_of_the_disk(tmp_path):
    async with hosted_in(tmp_path, history_bytes=int(2.5 * MB)) as hosted:
        hub = await run_repo(hosted)
        for number in range(8):
            commit = await hub.commit(REPO, {"weights": os.urandom(MB)}, "A round")
            await hub.tag(REPO, commit, f"run.{number}.0")

        assert await hub.resolve(REPO, "run.5.0")
        with pytest.raises(NotFoundError):
            await hub.resolve(REPO, "run.4.0")
    assert 3 * MB < sum(path.stat().st_size for path in hosted.home.host.rglob("*")) < 3.5 * MB


async def test_a_count_of_commits_does_not_cut_the_runs_history_but_a_full_disk_does(
    tmp_path, monkeypatch
):
    async with hosted_in(tmp_path) as hosted:
        hub = await run_repo(hosted)
        commits = [await hub.commit(REPO, {"w": bytes([n])}, "A round") for n in range(6)]
        await hub.prune(REPO, 2, 1)
        assert await hub.resolve(REPO, commits[0])

        monkeypatch.setattr(files, "FREE_BYTES", 2**60)
        await hub.commit(REPO, {"w": b"more"}, "A round")
        with pytest.raises(NotFoundError):
            await hub.resolve(REPO, commits[-1])


async def test_a_coordinator_writes_only_in_its_own_rounds_and_never_the_owners_files(tmp_path):
    async with hosted_in(tmp_path) as hosted:
        await run_repo(hosted)
        guest = await hosted.guest("val", RoleName.VALIDATOR)
        hub, hotkey = guest.hub(None), await hotkey_of(guest, RoleName.VALIDATOR)
        hosted.server.follow(run := run_of())
        run.amendments = [
            Amendment(from_round=2, coordinators=(hotkey,)),
            Amendment(from_round=4, coordinators=run.spec.coordinators),
        ]

        async def may_write(number, path="weights"):
            hosted.server.chain.block = run.boundary(number)
            try:
                return bool(await hub.commit(REPO, {}, "Drop", delete=[path]))
            except RefusedError:
                return False

        assert [await may_write(number) for number in range(1, 5)] == [False, True, True, False]
        for attempt in (hub.tag(REPO, "main", "final"), hub.prune(REPO, 2, 1)):
            with pytest.raises(RefusedError, match="val may write only"):
                await attempt
        assert not await may_write(3, "amendments/last.json")


async def test_a_stopped_hosts_home_can_read_its_run_but_not_amend_it(tmp_path):
    async with hosted_in(tmp_path) as hosted:
        commit = await (await run_repo(hosted)).commit(REPO, {"a": b"1"}, "Add")
        await hosted.stop()

        async with open_own_run(hosted.home, "validator") as backend:
            assert await backend.hub(None).read(REPO, commit, "a", 1) == b"1"
        with pytest.raises(OperatorError, match="the host is not running"):
            await hosted.owner()


async def test_the_mirror_gets_a_checkpoint_now_and_then_and_the_last_at_once(tmp_path):
    asked = []

    async def note_creation(request, response):
        if request.path == "/api/repos/create":
            asked.append(await request.json())

    def prepare(app):
        app.on_response_prepare.append(note_creation)

    async def publish(number, final=False):
        index = Index(round=number, checkpoint=number, final=final).model_dump_json().encode()
        round = {"model.safetensors": bytes([number]), "swarm.json": index, "data/0": b"private"}
        await hub.commit(REPO, round, "A round")
        await mirror.copy_if_due()
        commit = await real.resolve("ada/copy")
        assert set(await real.files("ada/copy", commit)) == {"model.safetensors"}
        return (await real.read("ada/copy", commit, "model.safetensors", 1))[0]

    async with hosted_in(tmp_path) as hosted, serve_hub(tmp_path / "hub", prepare) as (_, url):
        hub, real = await run_repo(hosted), HuggingFaceHub(url, "devnet-ada")
        archive = Archive(SimpleNamespace(repo=REPO, spec=SimpleNamespace(name="run")), hub)
        mirror = Mirror(hosted.server.files, archive, real, "ada/copy", tmp_path / "scratch")

        assert [await publish(2), await publish(3)] == [2, 2]
        assert await publish(1) == 1  # rolled back
        assert await publish(3, final=True) == 3
        assert await real.resolve("ada/copy", "final") == await real.resolve("ada/copy")
        assert asked and all("private" in (each.get("visibility"), *each) for each in asked)
        assert not await asyncio.to_thread((tmp_path / "scratch").exists)
