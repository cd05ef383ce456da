"""The validator's model, and the measurements that screening and audits share.

The `worker` lets one thread at a time use the model. `inputs` are contributions and the state that
they started from, read part by part. `sketch` summarises an update, `row_losses` tries it on rows
of text, `whitening` sharpens it for the mark test, and `sampling` makes draws that no miner can
foresee. `pinning` keeps the shards that all this reads on disk.
"""
