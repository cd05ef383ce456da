"""The miner. `loop.py` is its round.

The `inner_loop` takes DiLoCo's inner steps on a `training_thread` that never waits for the network.
At a boundary the `contributor` turns the progress (the pseudo-gradient) into a signed contribution,
and afterwards moves the weights to the sealed result. The `saver` decides when the `state_file` is
written, and `publishing` keeps the miner's own Hub repo.
"""
