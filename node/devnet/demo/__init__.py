"""`node demo`: a whole swarm on this machine.

`runner` hosts a devnet, launches a run, and starts the chosen `peers` as `processes`. It shows each
round in a `table`, and leaves its `results` in the home.
"""
