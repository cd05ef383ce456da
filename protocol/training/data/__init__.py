"""Training data: token `shards` on disk, and the `pages` (batches) that each miner draws from
them, which anyone can rebuild. A `batch` is what the model is given for some rows.
`chunks` lets a few rows be checked without their shard."""
