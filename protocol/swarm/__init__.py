"""How peers find each other and carry out a round together.

The `committer` and `discovery` publish our address, on the chain and in the DHT, and
 `directory` holds everyone else's. `rpc` carries the small
`requests`; anything large is a blob, which `fetching` pulls and `serving` hands out. On top of
those, `follower` runs an `allreduce` for each seal that a coordinator offers, and applies the one
that the chain anchors. `catch_up` reaches the head from any older state.
"""
