"""A large and old run behind a chain's websocket and a Hub's HTTP API, both on loopback.

It is a short run that the real loops played, with made-up but properly signed rounds after it.
"""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache
from pathlib import Path
from typing import Any

from bittensor import sp_core

from node.monitor.feed import SHOWN_ROUNDS
from node.stores.ledger import KEPT_BLOCKS, Ledger
from protocol.clients.hub import HuggingFaceHub
from protocol.commitments import Commitment
from protocol.messages import Anchor, anchor_of, sign
from protocol.state.archive import INDEX, REPORT, SEAL, Index, round_path
from tests.node.tools.played import LAST, Played
from tests.protocol.clients.chain.rpc_node import rpc_node
from tests.rig.hub import serve_hub
from validator.publishing.training_log import MAX_ENTRIES, TRAINING_LOG


def _add_rounds(played: Any, hotkeys: list[str], rounds: int) -> Anchor:
    """Every peer is merged in each round, like the first miner in the last that was played."""
    report, seal, key = (
        played.world.report(LAST),
        played.world.seal(LAST),
        played.nodes["v0"].hotkey,
    )
    verdict = played.world.verdicts(LAST)["m0"]
    crowd = {
        "verdicts": tuple(
            verdict.model_copy(update={"uid": uid, "hotkey": hotkey})
            for uid, hotkey in enumerate(hotkeys)
        ),
        "shares": dict.fromkeys(range(len(hotkeys)), 1 / len(hotkeys)),
        "accounts": dict.fromkeys(range(len(hotkeys)), report.accounts[verdict.uid])
        if report.accounts
        else {},
    }
    roster = tuple(seal.roster[0].model_copy(update={"hotkey": hotkey}) for hotkey in hotkeys)
    head = Anchor(round=rounds - SHOWN_ROUNDS, digest="0" * 64)
    for number in range(head.round + 1, rounds + 1):
        changes = {"round": number, "turn": number, "previous": head, "roster": roster}
        head = anchor_of(sealed := sign(seal.model_copy(update=changes), key))
        judged = report.model_copy(update={"round": number, "seal": head.digest, **crowd})
        played.newest[round_path(number, SEAL)] = sealed.blob
        played.newest[round_path(number, REPORT)] = sign(judged, key).blob
    log = json.loads(played.newest[TRAINING_LOG])
    entry = next(each for each in log["log_history"][::-1] if "eval_loss" in each)
    steps = range(1, rounds, rounds // MAX_ENTRIES + 1)
    log["log_history"] = [entry | {"step": n, "eval_loss": 2 + 4 / n**0.5} for n in steps]
    played.newest[TRAINING_LOG] = json.dumps(log, indent=1).encode()
    played.newest[INDEX] = Index(round=rounds, judged=rounds).model_dump_json().encode()
    return head


def _crowded_ledger(played: Any, peers: int) -> Ledger:
    state = json.loads(played.world.ledger.dump()) | {"max_uids": peers}
    ledger = Ledger.load(json.dumps(state).encode())
    for uid in range(len(ledger.neurons(ledger.head)), peers):
        ledger.register(sp_core.Keypair.create_from_seed(uid.to_bytes(32)).ss58_address)
    return ledger


def _anchor(played: Any, ledger: Ledger, head: Anchor) -> None:
    run, coordinator = played.run, played.nodes["v0"].address
    last = Commitment.parse(ledger.commitments(ledger.head)[coordinator].data, run)
    assert last
    ledger.skip(run.round(head.round).close - ledger.head)
    ledger.submit_commitment(coordinator, last.model_copy(update={"anchor": head}).encode(run))
    ledger.advance(run.round(head.round).end + ledger.finality_lag - ledger.head)


def _forget_early_blocks(ledger: Any) -> None:
    """The server hashes each block's header, which holds the hash of the block before it."""
    hashed, first = ledger.block_hash, ledger.head - KEPT_BLOCKS
    ledger.block_hash = cache(lambda block: hashed(block) if block > first else f"0x{block:064x}")
    for block in range(first, ledger.head):
        ledger.block_hash(block)


@asynccontextmanager
async def public_run(
    folder: Path, peers: int, rounds: int
) -> AsyncIterator[tuple[list[object], dict[str, str]]]:
    """Yields the flags and the environment with which a command reads it."""
    played = await asyncio.to_thread(Played)
    ledger, repo = _crowded_ledger(played, peers), played.run.repo
    hotkeys = [each.hotkey for each in ledger.neurons(ledger.head)]
    _anchor(played, ledger, _add_rounds(played, hotkeys, rounds))
    async with serve_hub(folder / "hub") as (_, url), rpc_node(ledger) as chain:
        _forget_early_blocks(ledger)
        hub = HuggingFaceHub(url, "devnet-owner")
        await hub.create(repo)
        await hub.commit(repo, played.newest, "All rounds")
        flags = ["--repo", repo, "--network", chain.url, "--home", folder / "home"]
        yield flags, {"HF_ENDPOINT": url, "HF_HOME": str(folder / "cache")}
