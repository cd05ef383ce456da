"""The client's own backend, mended where a node that runs for months needs it."""

import asyncio
from collections.abc import AsyncIterator
from hashlib import blake2b
from typing import Any

import bittensor as bt
from bittensor import settings

from protocol.base.errors import NotSentError

_NEWER_ITEMS = ("SubnetEpochConsensus", "ActivityCutoffFactorMilli")
_RUNTIME_UPDATED = "0x08"
"""The digest item with which a block says that its children run another runtime."""


class Websocket(bt.RpcSubstrate):
    def __init__(self, network: str) -> None:
        public = network == "finney"
        super().__init__(
            settings.resolve_endpoint(network)[1],
            fallback_endpoints=settings.default_fallback_endpoints(network) if public else [],
            archive_endpoints=settings.default_archive_endpoints(network) if public else [],
        )
        self._opened: list[Any] = []

    def _interface(self, endpoint: str, fallbacks: list[str]) -> Any:
        self._opened.append(super()._interface(endpoint, fallbacks))
        return self._opened[-1]

    async def close(self) -> None:
        """The client forgets a connection that is cancelled while it opens."""
        await asyncio.gather(*(opened.close() for opened in self._opened), return_exceptions=True)

    async def blocks(self, *, finalized: bool = False) -> AsyncIterator[dict[str, Any]]:
        """Adds each header's `hash`, and tells the client which runtime the block has, if that is
        its parent's. The client would spend up to 5 RPCs a block on those two."""
        runtimes, previous = self.raw._runtimes._spec_by_block_hash, None
        async for block in super().blocks(finalized=finalized):
            header = block["header"]
            header["hash"] = hash_of(header)
            if header["parentHash"] == previous and (runtime := runtimes.get(previous)):
                runtimes.set(header["hash"], runtime)
            previous = None if _RUNTIME_UPDATED in header["digest"]["logs"] else header["hash"]
            yield block

    async def query(
        self,
        module: str,
        storage_function: str,
        params: list[Any] | None = None,
        block_hash: str | None = None,
    ) -> Any:
        """An item that the runtime does not have yet reads as None. The client asks for one before
        it sets weights, and would set none on such a runtime."""
        try:
            return await super().query(module, storage_function, params, block_hash)
        except ValueError:
            if storage_function in _NEWER_ITEMS:
                return None
            raise

    async def submit(
        self,
        call: Any,
        keypair: Any,
        *,
        nonce: int | None = None,
        period: int | None = None,
        wait_for_inclusion: bool = True,
        wait_for_finalization: bool = True,
    ) -> bt.ExtrinsicResult:
        """Asks for the nonce every time. The client asks once and then counts, which goes wrong
        when another program signs with the hotkey, or when a write is cancelled."""
        try:
            if nonce is None:
                nonce = await self.raw.get_account_next_index(keypair.ss58_address, use_cache=False)
            era = None if period is None else {"period": period}
            signed = await self.raw.create_signed_extrinsic(call, keypair, nonce=nonce, era=era)
        except Exception as error:  # the transport's errors share no base class
            raise NotSentError(f"could not prepare it: {error}") from error
        return await self.submit_signed(
            signed,
            keypair,
            wait_for_inclusion=wait_for_inclusion,
            wait_for_finalization=wait_for_finalization,
        )


def hash_of(header: dict[str, Any]) -> str:
    """A block's hash is the BLAKE2b-256 of its header in SCALE. Digest items arrive in SCALE."""
    logs = header["digest"]["logs"]
    parent, state, extrinsics, *items = (
        bytes.fromhex(each.removeprefix("0x"))
        for each in (header["parentHash"], header["stateRoot"], header["extrinsicsRoot"], *logs)
    )
    fields = parent, _compact(header["number"]), state, extrinsics, _compact(len(logs)), *items
    return "0x" + blake2b(b"".join(fields), digest_size=32).hexdigest()


def _compact(number: int) -> bytes:
    """SCALE's compact form of a 32-bit number. The low two bits say how long it is."""
    for mode, length in enumerate((1, 2, 4)):
        if number < 1 << (8 * length - 2):
            return (number << 2 | mode).to_bytes(length, "little")
    return b"\3" + number.to_bytes(4, "little")
