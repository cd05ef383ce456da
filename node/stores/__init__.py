"""What a chain and a Hub keep, for the two servers that stand in for them: the devnet, and the host
of a private run.

`ledger` holds one subnet's state under the real chain's rules, `eviction` among them. `repos` keeps
model repos on disk. Neither has a clock or a network.
"""
