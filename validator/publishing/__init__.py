"""Step 8: the round goes on the Hub. `records` keeps signed reports until they are published.
Coordinators bring the `run_repo` and its `training_log` up to date, and every validator has its
`own_repo`."""
