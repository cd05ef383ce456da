"""What only validators do. `loop.py` is the round, and `wiring.py` builds its steps.

All the while, one coordinator does the `sequencing` of syncs, and gives out the `seats`. At a
boundary come `admission` and `sealing`, by the coordinator whose slot it is; then `judging`,
`auditing`, `weights` and `publishing`, by every validator. `measuring` is the model that they use,
and `history` is what one round leaves for the next.
"""
