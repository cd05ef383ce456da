import asyncio
import gzip
import hashlib
import json
import os
import sys

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from node.owner.data.folder import read_manifest
from node.owner.data.hub_dataset import choose_files

COMMIT = "a" * 40
PATHS = [
    "README.md",
    "dataset_infos.json",
    "de/train-0.parquet",
    "en/c4-train.0.json.gz",
    "en/c4-validation.0.json.gz",
    "test/0.jsonl",
]


@pytest.mark.parametrize(
    ("within", "chosen"),
    [("", [2, 3]), ("en", [3]), ("test", [5]), ("en/*", [3, 4]), (PATHS[4], [4]), ("e", [])],
)
def test_test_splits_are_taken_only_when_asked_for(within, chosen):
    assert choose_files(PATHS, within) == [PATHS[index] for index in chosen]


def dataset_server(files, on_download):
    """As much of the Hub as the real client needs to read one dataset."""

    async def info(request):
        siblings = [{"rfilename": path} for path in files]
        return web.json_response({"id": "owner/corpus", "sha": COMMIT, "siblings": siblings})

    async def tree(request):
        entries = [{"type": "file", "path": p, "size": len(files[p]), "oid": COMMIT} for p in files]
        return web.json_response(entries)

    async def download(request):
        content = files[request.match_info["path"]]
        if request.method == "GET":
            on_download()
        etag = hashlib.sha256(content).hexdigest()
        return web.Response(body=content, headers={"ETag": etag, "X-Repo-Commit": COMMIT})

    app = web.Application()
    app.router.add_get("/api/datasets/owner/corpus", info)
    app.router.add_get(f"/api/datasets/owner/corpus/revision/{COMMIT}", info)
    app.router.add_get(f"/api/datasets/owner/corpus/tree/{COMMIT}", tree)
    app.router.add_get(f"/datasets/owner/corpus/resolve/{COMMIT}/{{path:.+}}", download)
    return TestServer(app)


@pytest.mark.parametrize(("budget", "downloads", "records"), [(None, 3, 600), (2750, 2, 264)])
async def test_a_hub_dataset_is_on_disk_one_file_at_a_time(tmp_path, budget, downloads, records):
    lines = "\n".join(json.dumps({"text": f"record {n:03}"}) for n in range(200))
    files = {f"data/train-[{n}].jsonl.gz": gzip.compress(lines.encode()) for n in range(3)}
    on_disk = []
    script = (
        "import sys, pathlib, node.owner.data.prepare as p; "
        f"p.prepare(['hf://datasets/owner/corpus'], pathlib.Path(sys.argv[1]), max_tokens={budget})"
    )
    async with dataset_server(files, lambda: on_disk.append([*tmp_path.rglob("*.gz")])) as server:
        # The client reads its endpoint once, as it is imported.
        hub = {"HF_ENDPOINT": str(server.make_url("")), "HF_HOME": str(tmp_path / "cache")}
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-c", script, tmp_path / "out", env=os.environ | hub
        )
        assert await process.wait() == 0
    assert on_disk == [[]] * downloads and not [*tmp_path.rglob("*.gz")]
    assert sum(shard.text_bytes for shard in read_manifest(tmp_path / "out").shards) == records * 10
