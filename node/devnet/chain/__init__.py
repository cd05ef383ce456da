"""The devnet's chain.

`ledger` holds one subnet's state and enforces the real chain's rules. `runtime` presents it as
storage items and calls, `server` makes blocks and serves them over HTTP, and `substrate` connects
bittensor's client to that server.
"""
