"""The miner. `loop.py` is its round.

The `inner_loop` takes steps on a `training_thread` that never waits for the network. Between steps,
`local_weights` cuts the progress that syncs send, and applies their results. At a boundary the
`contributor` signs a manifest of the steps, and `publishing` keeps the miner's own Hub repo.
"""
