"""Training data: token `shards` on disk, the `deck` that shuffles their rows, and the `pages`
(batches) that each miner takes from its `stretches` of it, which anyone can rebuild.
A `batch` is what the model is given for some rows.
`chunks` lets a few rows be checked without their shard."""
