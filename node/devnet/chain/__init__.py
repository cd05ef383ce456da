"""The devnet's chain.

`runtime` presents a ledger (`node.stores`) as storage items and calls, `server` makes blocks and
serves them over HTTP, and `substrate` connects bittensor's client to that server.
"""
