"""What only validators do. `loop.py` is the round, and each folder is one of its steps,
which `wiring.py` builds:

admission → seats → screening → sealing, by the coordinator whose slot it is; then judging →
auditing → weights → publishing, by every validator.

`measuring/` is the model on which screening and audits run, and `history/` is what one round leaves
for the next.
"""
