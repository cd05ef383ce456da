"""A chain and a Hub on this machine, below the real `bittensor` and `huggingface_hub` clients.

`server` puts the `chain` and the `hub` behind one port. `client` is the `Backend` that points the
real clients at that port, `owner` launches runs there, and `access` finds a devnet or starts one.
`demo` runs a whole swarm on it, with `misbehaving` miners if asked.
"""
