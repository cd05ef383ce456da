"""Seeing a node or a run. Nothing here changes either.

Of one node: `vitals` reads the running peer and its `syncs` into a `status`, which `server` answers
with, also as Prometheus `metrics`, and which `tracking` sends to Weights & Biases. `running` finds
a home's nodes.

Of the run: an `observer` reads the chain and the Hub, `feed` keeps the recent rounds, and `views`
shapes them, with `advice` for each verdict, the `run_state` and a host's `guests`, for the
`dashboard`.
"""
