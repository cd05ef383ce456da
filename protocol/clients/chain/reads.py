"""Reading blocks, the subnet's rules, its neurons and their commitments."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import bittensor as bt

from protocol.base.interfaces import Neuron, SubnetRules, Written
from protocol.clients.chain.connection import Connection
from protocol.clients.chain.heads import Heads

_RAO = 1e9
_KEPT_HASHES = 4096


class Reads:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._heads = Heads()
        self._finalized = -1
        self._hashes: dict[int, str] = {}

    async def rules(self) -> SubnetRules:
        """4 RPCs."""
        async with self._connection.attempt("read the subnet's rules") as substrate:
            graph = await self._connection.metagraph(substrate, None)
            subnet = [self._connection.netuid]
            consensus = await substrate.query("SubtensorModule", "SubnetEpochConsensus", subnet)
            # Newer runtimes state the cutoff in thousandths of the tempo.
            factor = await substrate.query("SubtensorModule", "ActivityCutoffFactorMilli", subnet)
            tempo = int(graph["tempo"])
            return SubnetRules(
                owner=str(graph["owner_hotkey"]),
                block_seconds=await substrate.block_time(),
                tempo=tempo,
                commitment_quota=int(await substrate.query("Commitments", "MaxSpace")),
                weights_rate_limit=int(graph["weights_rate_limit"]),
                immunity_period=int(graph["immunity_period"]),
                commit_reveal=bool(graph["commit_reveal_weights_enabled"]),
                reveal_period=int(graph["commit_reveal_period"]),
                activity_cutoff=int(factor * tempo // 1000 if factor else graph["activity_cutoff"]),
                min_allowed_weights=int(graph["min_allowed_weights"]),
                null_consensus=consensus in ("Null", {"Null": None}),
            )

    async def finalized_block(self) -> int:
        """1 RPC, or 2 for a new block. It never goes back, even if an endpoint lags."""
        async with self._connection.attempt("read the finalized block") as substrate:
            block = int(await substrate.finalized_block_number())
            self._finalized = max(self._finalized, block)
            return self._finalized

    async def next_block(self) -> int:
        """No RPC while the endpoint pushes the blocks, and none for their hashes afterwards."""
        header = await self._heads.next()
        async with self._connection.attempt("read the finalized block") as substrate:
            header = header or await self._heads.subscribe(substrate)
            block = int(header["number"])
            self._remember(block, str(header["hash"]))
            self._finalized = max(self._finalized, block)
            return self._finalized

    async def block_hash(self, block: int) -> str:
        """No RPC for a finalized block that was asked for before; else 1 to 3."""
        if block in self._hashes:
            return self._hashes[block]
        async with self._connection.attempt(f"read the hash of block {block}") as substrate:
            return await self._hash(substrate, block)

    async def neurons(self, block: int) -> Sequence[Neuron]:
        """1 RPC, and the block's hash."""
        async with self._connection.attempt(f"read the neurons at block {block}") as substrate:
            graph = await self._connection.metagraph(substrate, await self._hash(substrate, block))
            return [
                Neuron(
                    uid,
                    str(hotkey),
                    registered_at=int(graph["block_at_registration"][uid]),
                    stake=int(graph["total_stake"][uid]) / _RAO,
                    permit=bool(graph["validator_permit"][uid]),
                    last_update=int(graph["last_update"][uid]),
                    owns_subnet=hotkey == graph["owner_hotkey"],
                )
                for uid, hotkey in enumerate(graph["hotkeys"])
            ]

    async def commitments(self, block: int, hotkeys: Collection[str]) -> Mapping[str, Written]:
        """1 RPC, and the block's hash. The whole map would cost 2 for each 100 entries, and it
        keeps those of hotkeys that left long ago."""
        async with self._connection.attempt(f"read the commitments at block {block}") as substrate:
            keys = [[self._connection.netuid, hotkey] for hotkey in hotkeys]
            entries = await substrate.query_batch(
                "Commitments", "CommitmentOf", keys, await self._hash(substrate, block)
            )
            rows = zip(hotkeys, map(_parse, entries), strict=True)
            return {hotkey: written for hotkey, written in rows if written}

    async def _hash(self, substrate: bt.Substrate, block: int) -> str:
        if block in self._hashes:
            return self._hashes[block]
        # Decided before asking: a block may be replaced, and then finalized, while we wait.
        final = block <= self._finalized
        block_hash = await substrate.block_hash(block)
        if final:
            self._remember(block, block_hash)
        return block_hash

    def _remember(self, block: int, block_hash: str) -> None:
        self._hashes[block] = block_hash
        if len(self._hashes) > _KEPT_HASHES:
            del self._hashes[next(iter(self._hashes))]


def _parse(entry: Any) -> Written | None:
    """None unless it is plain bytes: any hotkey may also commit hashes, flags and timelocks."""
    try:
        data = b""
        for field in entry["info"]["fields"]:
            ((kind, value),) = field.items()
            piece = bytes.fromhex(value.removeprefix("0x")) if value else b""
            if kind != f"Raw{len(piece)}":
                return None
            data += piece
        return Written(int(entry["block"]), data)
    except (AttributeError, KeyError, TypeError, ValueError):
        return None
