"""What an operator runs. Imports point down this list.

- `api`, `cli`: the public Python API, and the commands. Neither imports the other.
- `backends`: chooses between the public chain, a devnet and a private run.
- `devnet`: a chain and a Hub on this machine, and the demo.
- `host`: a private run's host, and a guest's link to it.
- `tools`: doctor, explain, verify, eval and the other commands that look on from outside.
- `app`: puts a miner or a validator on real clients.
- `monitor`: status, metrics and the dashboard.
- `miner`, `owner`: the miner's loop; preparing, launching and amending a run.
- `stores`: the ledger and the repos that stand in for a chain and a Hub.
- `system`: settings, the home folder, keys, logs and signals.
"""
