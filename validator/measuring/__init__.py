"""The validator's model. The `worker` lets one thread at a time use it, `sampling` makes draws that
no miner can foresee, and `pinning` keeps the shards that measurements read on disk."""
