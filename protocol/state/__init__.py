"""What a peer knows and keeps.

From the chain: the `clock`, and the `chain_view` of members with its `head_tracker`.
From the Hub: the run's `archive`, and the corpus through
the `shard_cache` and the `row_reader`; a peer writes to its `own_repo`. On disk: the
content-addressed `blobs`, among which `global_state` names the current weights; `checkpoint` turns
those into a transformers folder and back. The `journal` is only for the operator.
"""
