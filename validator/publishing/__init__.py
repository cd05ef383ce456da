"""The round goes on the Hub, at the pace that `protocol.spec.hub_plan` sets.

`records` keeps signed reports until they are published, and every validator publishes its
`own_verdicts`. A coordinator's `publisher` decides when to write to the `run_repo`, which makes
the commits and extends the `training_log` and the `totals`. Checkpoints wait in the `outbox`.
"""
