"""Rebuilding a miner's batches from the config that it published."""

import asyncio
from pathlib import Path

import torch
from pydantic import BaseModel, Field, ValidationError
from safetensors.torch import save_file
from torch import Tensor

from node.miner.inner_loop import chain_pages
from node.monitor.observer import observe
from node.system.backend import OpenBackend, check_repo, find_run
from node.system.home import Home
from node.system.settings import Target
from protocol.base.errors import NotFoundError, OperatorError
from protocol.base.files import replacing
from protocol.base.interfaces import Hub
from protocol.base.schema import Number, RepoId, Ss58, first_problem
from protocol.messages import MAX_BLOCK_LIST, Rows
from protocol.state.checkpoint import CONFIG
from protocol.state.shard_cache import open_corpus
from protocol.training.data.pages import Corpus

CONFIG_LIMIT = 2**20
MAX_TOKENS = 2**30


class _Author(BaseModel):
    hotkey: Ss58
    run: RepoId
    page_digests: list[str | None]
    rows: list[Rows] = []


class _Config(BaseModel):
    block_list: list[Number] = Field(max_length=MAX_BLOCK_LIST)
    page_counts: list[Number]
    swarm_miner: _Author


async def rebuild(
    home: Home, target: Target, open_backend: OpenBackend, source: str, out: Path | None
) -> str:
    async with open_backend(home, target) as backend:
        hub = backend.hub(None)
        config = await _read_config(hub, source)
        run = await find_run(home, hub, config.swarm_miner.run)
        if sum(config.page_counts) * run.spec.inner.page_tokens > MAX_TOKENS:
            raise OperatorError(f"{source} claims over {MAX_TOKENS:,} tokens, too many to rebuild")
        async with backend.chain(run.network, run.netuid, None) as chain:
            await observe(run, hub, chain)  # which reads the amendments, and so any new data
            hashes = [await chain.block_hash(block) for block in config.block_list]
        shards = await open_corpus(run, hub, home.cache / "data" / run.id[:16])
        batches = await asyncio.to_thread(_rebuild, shards.corpus, config, hashes, keep=bool(out))
    if out:
        with replacing(out) as draft:
            save_file(batches, draft, {"version": "1"})
    return (
        f"Rebuilt {sum(config.page_counts)} batches from {len(hashes)} block(s); they are the ones "
        "whose digests the miner published."
    )


async def _read_config(hub: Hub, source: str) -> _Config:
    if Path(source).is_file():
        with Path(source).open("rb") as file:
            data = file.read(CONFIG_LIMIT)
    else:
        repo, _, revision = source.partition("@")
        check_repo(repo, "SOURCE")
        try:
            commit = await hub.resolve(repo, revision or "main")
            data = await hub.read(repo, commit, CONFIG, CONFIG_LIMIT)
        except NotFoundError:
            raise OperatorError(f"{source} is no file, and no Hub repo with a {CONFIG}") from None
    try:
        config = _Config.model_validate_json(data)
    except ValidationError as error:
        raise OperatorError(f"{source} is not a miner's config ({first_problem(error)})") from None
    miner = config.swarm_miner
    miner.rows = miner.rows or [() for _ in config.block_list]
    blocks = len(config.block_list)
    if not blocks == len(config.page_counts) == len(miner.page_digests) == len(miner.rows):
        raise OperatorError(f"{source} is not a miner's config (its lists differ in length)")
    return config


def _rebuild(
    corpus: Corpus, config: _Config, hashes: list[str], *, keep: bool
) -> dict[str, Tensor]:
    """By block: [pages, batch_size, sequence_length + 1]."""
    miner, batches = config.swarm_miner, {}
    claims = zip(
        config.block_list, hashes, config.page_counts, miner.page_digests, miner.rows, strict=True
    )
    for block, block_hash, count, published, rows in claims:
        digest, pages = "", []
        for counter in range(count):
            page = corpus.page(miner.hotkey, block, block_hash, counter, rows)
            digest = chain_pages(digest, page)
            pages += [page] if keep else []
        if digest != published:
            raise OperatorError(f"the miner's digest for block {block} is not that of its pages")
        if pages:
            batches[str(block)] = torch.stack(pages)
    return batches
