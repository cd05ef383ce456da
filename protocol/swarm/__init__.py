"""How peers find each other and talk.

The `committer` and `discovery` publish our address, on the chain and in the DHT, and the
`directory` holds everyone else's. `rpc` carries the `requests`, which are small. Anything that is
stored is a blob, which `fetching` pulls and `serving` hands out.
"""
