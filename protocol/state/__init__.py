"""What a peer knows and keeps.

From the chain: the `clock`, and the `chain_view` of members and of the head. From the Hub: the
run's `archive` and the `shard_cache`. On disk: the content-addressed `blobs`, among which
`global_state` names the current weights; `checkpoint` turns those into a transformers folder and
back. The `journal` is only for the operator.
"""
