"""The subnet on a Bittensor chain, through the official client.

`connection` bounds each call and names its failures, `websocket` mends the client's own backend,
`heads` follows the finalized blocks, and `reads` and `writes` hold the calls. Public endpoints
allow an address about one request a second, so each call states its cost in RPCs. The first read at
a block that `heads` did not bring costs the client 2 more, to learn that block's runtime.
"""

import os
from pathlib import Path
from typing import Self

import bittensor as bt

from protocol.clients.chain.connection import Connection, check_network
from protocol.clients.chain.reads import Reads
from protocol.clients.chain.writes import WEIGHTS_VERSION, Writes
from protocol.clients.wallet import Wallet

__all__ = ["WEIGHTS_VERSION", "BittensorChain", "check_network"]


class BittensorChain(Reads, Writes):
    """Connects on first use, and again after a failure. `timeout` bounds a read, in seconds."""

    def __init__(
        self,
        network: str,
        netuid: int,
        wallet: Wallet | None,
        *,
        cache: Path,
        substrate: bt.Substrate | None = None,
        timeout: float = 30.0,
    ) -> None:
        connection = Connection(network, netuid, substrate, timeout)
        # The client has no other way to be told, and would write to ~/.bittensor.
        os.environ["BITTENSOR_RUNTIME_CACHE_DIR"] = str(cache / "runtimes")
        os.environ["BTCLI_TOKEN_SYMBOLS_CACHE"] = str(cache / "token_symbols.json")
        Reads.__init__(self, connection)
        Writes.__init__(self, connection, wallet)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._heads.close()
        await self._connection.close()
