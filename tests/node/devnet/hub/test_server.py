import asyncio
import hashlib
import json
import os
import sys

import aiohttp
import pytest
from huggingface_hub import HfApi

from protocol.base.errors import RefusedError, UnavailableError
from protocol.clients.hub import HuggingFaceHub
from tests.rig.hub import serve_hub

REPO = "ada/model"
ADA = {"Authorization": "Bearer devnet-ada"}


def disk_use(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


async def created(url):
    hub = HuggingFaceHub(url, "devnet-ada")
    await hub.create(REPO)
    return hub


async def test_a_commit_is_flushed_before_it_is_answered(tmp_path, monkeypatch):
    flushed = set()
    monkeypatch.setattr(os, "fsync", lambda descriptor: flushed.add(os.fstat(descriptor).st_ino))
    async with serve_hub(tmp_path) as (_, url):
        await (await created(url)).commit(REPO, {"a": b"data"}, "Add")
        files = [path for path in tmp_path.rglob("*") if path.is_file()]
        assert "refs.json" in {path.name for path in files}
        assert {path.stat().st_ino for path in files} <= flushed


async def test_repos_tags_and_grants_survive_a_restart(tmp_path):
    async with serve_hub(tmp_path, organizations={"ada": "ada"}) as (server, url):
        server.grant(REPO, "bob")
        hub = await created(url)
        commit = await hub.commit(REPO, {"a": b"1"}, "First")
        await hub.tag(REPO, commit, "run.1.0")
    async with serve_hub(tmp_path, organizations={"ada": "ada"}) as (_, url):
        bob, eve = HuggingFaceHub(url, "devnet-bob"), HuggingFaceHub(url, "devnet-eve")
        assert await eve.read(REPO, await eve.resolve(REPO, "run.1.0"), "a", 1) == b"1"
        await bob.create(REPO)
        await bob.commit(REPO, {"a": b"2"}, "Second", parent=commit)
        for call in (
            bob.create("ada/another"),
            eve.commit(REPO, {"a": b"3"}, "Third"),
            eve.tag(REPO, commit, "mine"),
            eve.prune(REPO, 1, 1),
        ):
            with pytest.raises(RefusedError):
                await call


async def test_equal_files_are_stored_once_and_a_squash_frees_the_disk(tmp_path):
    size = 1_000_000
    async with serve_hub(tmp_path) as (_, url):
        hub = await created(url)
        for number in range(4):
            content = bytes([number]) * size
            commit = await hub.commit(REPO, {"a": content, "copy": content}, "More")
            await hub.tag(REPO, commit, f"run.{number}.0")
        assert disk_use(tmp_path) // size == 4
        await hub.prune(REPO, 2, 5)
        assert disk_use(tmp_path) // size == 1
        assert await hub.read(REPO, await hub.resolve(REPO), "copy", size) == content


async def test_the_real_client_sees_history_refs_and_folders(tmp_path):
    def browse(api, first):
        assert [c.title for c in api.list_repo_commits(REPO)] == ["Two", "One", "initial commit"]
        assert [(t.name, t.target_commit) for t in api.list_repo_refs(REPO).tags] == [("v1", first)]
        assert api.list_repo_files(REPO) == ["top", "dir/sub/deep"]
        assert [entry.path for entry in api.list_repo_tree(REPO, "dir")] == ["dir/sub"]
        api.hf_hub_download(REPO, "top", revision="v1", local_dir=tmp_path / "old")
        api.snapshot_download(REPO, local_dir=tmp_path / "new")
        api.delete_folder("dir", REPO)
        assert api.list_repo_files(REPO) == ["top"]

    async with serve_hub(tmp_path / "hub") as (_, url):
        hub = await created(url)
        first = await hub.commit(REPO, {"top": b"1"}, "One")
        await hub.tag(REPO, first, "v1")
        await hub.commit(REPO, {"top": b"2", "dir/sub/deep": bytes(500_000)}, "Two")
        await asyncio.to_thread(browse, HfApi(endpoint=url, token="devnet-ada"), first)
    assert (tmp_path / "old/top").read_bytes() == b"1"
    assert (tmp_path / "new/dir/sub/deep").read_bytes() == bytes(500_000)


async def test_bad_requests_are_refused_and_change_nothing(tmp_path):
    def commit_of(key, **value):
        lines = [{"key": "header", "value": {"summary": "Bad"}}, {"key": key, "value": value}]
        return f"/api/models/{REPO}/commit/main", "\n".join(map(json.dumps, lines))

    bad = [
        *(commit_of("file", path=path, content="") for path in ("../a", "/a", ".git/a", "a\n", "")),
        commit_of("lfsFile", path="a", oid="../refs.json"),
        commit_of("lfsFile", path="a", oid="1" * 64),
        commit_of("other"),
        (f"/api/models/{REPO}/commit/main", "not json"),
        (f"/api/models/{REPO}/tag/main", '{"tag": "main"}'),
        (f"/api/models/{REPO}/preupload/main", '{"files": [{"path": "a", "size": 1e15}]}'),
        ("/api/repos/create", '{"name": "../outside"}'),
    ]
    async with serve_hub(tmp_path) as (_, url), aiohttp.ClientSession(url, headers=ADA) as http:
        await created(url)
        before = sorted(tmp_path.rglob("*"))
        for path, body in bad:
            async with http.post(path, data=body) as response:
                assert response.status == 400, body
        assert sorted(tmp_path.rglob("*")) == before


async def test_an_upload_needs_its_ticket_its_size_and_its_digest(tmp_path):
    offer = {"oid": hashlib.sha256(b"right").hexdigest(), "size": 5}
    async with serve_hub(tmp_path) as (_, url), aiohttp.ClientSession(headers=ADA) as http:
        await created(url)
        batch = f"{url}/{REPO}.git/info/lfs/objects/batch"
        async with http.post(batch, json={"operation": "upload", "objects": [offer]}) as response:
            href = (await response.json())["objects"][0]["actions"]["upload"]["href"]
        for target, body, status in (
            (href.split("?")[0], b"right", 403),
            (href, b"too long", 413),
            (href, b"wrong", 400),
            (href, b"right", 200),
        ):
            assert not list(tmp_path.glob("*/*/uploads/*"))
            async with http.put(target, data=body) as response:
                assert response.status == status


async def run_against(url, script, folder):
    """In a process of its own: the libraries read HF_ENDPOINT once, when they are imported."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    env |= {"HF_ENDPOINT": url, "HF_HOME": str(folder / "cache"), "HF_TOKEN": "devnet-ada"}
    child = await asyncio.create_subprocess_exec(sys.executable, "-c", script, folder, env=env)
    assert await child.wait() == 0


async def test_public_files_come_by_name_and_failures_name_a_cure(tmp_path):
    script = """
import pathlib, sys
from protocol.base import progress
from protocol.base.errors import OperatorError
from protocol.clients.hub import fetch_public, list_public, survey_public
assert list_public("ada/model") == ["config.json", "weights"]
assert [path.name for path in fetch_public("ada/model", ["*.json"]).iterdir()] == ["config.json"]
listing = survey_public("ada/model")
assert listing.sizes == {"config.json": 2, "weights": 3}
progress.QUIET_SECONDS, steps = 0, []
progress.log.info = lambda *_, extra: steps.append(extra["progress"][:3])
fetch_public("ada/model", ["weights"], revision=listing.commit, into=pathlib.Path(sys.argv[1]))
assert steps == [("downloading ada/model", 3, 3)], steps
for repo, pattern, cure in [
    ("ada/model", "*.txt", "no file that matches"),
    ("ada/missing", "*", "Check the name"),
    ("a/b/c", "*", "Check the name"),
    ("ada/gated", "*", "accept its terms"),
    ("ada/down", "*", "Check the network"),
]:
    try:
        sys.exit(f"fetched {fetch_public(repo, [pattern])}")
    except OperatorError as error:
        assert cure in str(error), error
"""
    async with serve_hub(tmp_path / "hub") as (server, url):
        hub = await created(url)
        await hub.commit(REPO, {"config.json": b"{}", "weights": b"123"}, "First")
        server.faults.answer(403, match="gated")
        server.faults.answer(503, match="down")
        await run_against(url, script, tmp_path)
    assert (tmp_path / "weights").read_bytes() == b"123"


@pytest.mark.soak
async def test_transformers_loads_a_model_by_name(tmp_path):
    script = """
import asyncio, pathlib, sys, torch
from transformers import AutoModelForCausalLM, LlamaConfig
from protocol.clients.hub import HuggingFaceHub
config = LlamaConfig(
    vocab_size=256, hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2
)
saved, folder = AutoModelForCausalLM.from_config(config), pathlib.Path(sys.argv[1], "saved")
saved.save_pretrained(folder)
files = {path.name: path for path in folder.iterdir()}
asyncio.run(HuggingFaceHub(None, None).commit("ada/model", files, "First"))
loaded = AutoModelForCausalLM.from_pretrained("ada/model")
torch.testing.assert_close(loaded.state_dict(), saved.state_dict(), rtol=0, atol=0)
"""
    async with serve_hub(tmp_path / "hub") as (_, url):
        await created(url)
        await run_against(url, script, tmp_path)


async def test_a_personal_repo_cannot_be_shared(tmp_path):
    async with serve_hub(tmp_path) as (server, url):
        await created(url)
        server.grant(REPO, "bob")
        with pytest.raises(RefusedError):
            await HuggingFaceHub(url, "devnet-bob").commit(REPO, {"a": b"1"}, "First")


async def test_a_folder_has_a_limit_on_its_files_and_folders(tmp_path, monkeypatch):
    monkeypatch.setattr("node.stores.repos.MAX_FOLDER_ENTRIES", 2)
    async with serve_hub(tmp_path) as (_, url):
        hub = await created(url)
        await hub.commit(REPO, {"r/1/a": b"1", "r/1/b": b"1", "r/2": b"1"}, "First")
        with pytest.raises(UnavailableError, match="A folder holds at most 2"):
            await hub.commit(REPO, {"r/3/a": b"1"}, "Second")
