"""Writing our commitment and our weights."""

import math
from collections.abc import Mapping
from typing import Any

import bittensor as bt

from protocol.base.errors import NotSentError, OperatorError, RefusedError
from protocol.clients.chain.connection import Connection
from protocol.clients.wallet import Wallet

WEIGHTS_VERSION = 1
"""Sent with our weights. A subnet's owner shuts out older validators by requiring a higher one."""

_FIELD_BYTES = 128
_MAX_COMMITMENT_BYTES = 3 * _FIELD_BYTES
# A write replaces the last, so one that was given up on must not surface long afterwards.
_ERA_BLOCKS = 8
_TURNED_AWAY = ("Stale", "PriorityTooLow", "AncientBirthBlock")
"""The pool's answers to a nonce that another write took first, and to an era that has ended."""


class Writes:
    def __init__(self, connection: Connection, wallet: Wallet | None) -> None:
        self._connection = connection
        self._wallet = wallet

    async def commit(self, data: bytes) -> None:
        """About 8 RPCs."""
        hotkey = self._hotkey()
        if len(data) > _MAX_COMMITMENT_BYTES:
            raise RefusedError(
                f"a commitment holds {_MAX_COMMITMENT_BYTES} bytes, and this one has {len(data)}"
            )
        pieces = [data[at : at + _FIELD_BYTES] for at in range(0, len(data), _FIELD_BYTES)]
        info = {"fields": [{f"Raw{len(piece)}": piece} for piece in pieces]}
        call = bt.calls.Commitments.set_commitment(netuid=self._connection.netuid, info=info)
        async with self._connection.attempt("write our commitment", write=True) as substrate:
            result = await bt.Client(self._connection.network, substrate=substrate).submit_call(
                call, hotkey, signer="hotkey", period=_ERA_BLOCKS, wait_for_finalization=False
            )
            _check_included(result)

    async def set_weights(self, weights: Mapping[int, float]) -> None:
        """About 25 RPCs, or 35 under commit-reveal, which the client picks by itself."""
        hotkey = self._hotkey()
        if not any(weights.values()) or not all(0 <= w < math.inf for w in weights.values()):
            raise RefusedError("weights must be finite, not negative and not all zero")
        intent = bt.SetWeights(
            netuid=self._connection.netuid,
            uids=list(weights),
            weights=list(weights.values()),
            version_key=WEIGHTS_VERSION,
        )
        async with self._connection.attempt("set weights", write=True) as substrate:
            # Naming the head makes the client learn its runtime once, not in 7 concurrent reads.
            graph = await self._connection.metagraph(substrate, await substrate.block_hash())
            _check_may_weigh(graph, hotkey.ss58_address, weights)
            result = await bt.Client(self._connection.network, substrate=substrate).execute(
                intent, hotkey, period=_ERA_BLOCKS, wait_for_finalization=False
            )
            _check_included(result)

    def _hotkey(self) -> Any:
        if self._wallet is None:
            raise OperatorError("writing to the chain takes a hotkey; name one with --wallet")
        return self._wallet.hotkey


def _check_may_weigh(graph: Mapping[str, Any], hotkey: str, weights: Mapping[int, float]) -> None:
    """Under commit-reveal the chain would accept these mistakes, and drop the weights later."""
    hotkeys = list(graph["hotkeys"])
    if hotkey not in hotkeys:
        raise RefusedError(f"hotkey {hotkey} is not registered")
    if not graph["validator_permit"][hotkeys.index(hotkey)]:
        raise RefusedError(f"hotkey {hotkey} has no validator permit; it needs more stake")
    if graph["weights_version"] > WEIGHTS_VERSION:
        raise RefusedError(
            f"the subnet requires weights version {graph['weights_version']}, "
            f"and this node has {WEIGHTS_VERSION}; upgrade it"
        )
    if unknown := sorted(uid for uid in weights if not 0 <= uid < len(hotkeys)):
        raise RefusedError(f"UID {unknown[0]} does not exist")


def _check_included(result: bt.ExtrinsicResult) -> None:
    if not result.success and result.block_hash is not None:
        raise RefusedError(result.message)
    if result.error is not None and result.error.name in _TURNED_AWAY:
        raise NotSentError(result.message)
    # What else never reached a block may have been refused, or only dropped from one node's pool.
    result.raise_for_failure()
