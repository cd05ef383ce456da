"""DiLoCo's inner loop: local optimizer steps on one miner's devices.

`trainer` steps on one device and `parallel` on several, over `ranks` that FSDP2 shards; both use
`steps` and `optimizers`. `model/` builds the network, `data/` chooses its batches, and `evaluator`
is the validators' model. Nothing here knows of peers or rounds.
"""
