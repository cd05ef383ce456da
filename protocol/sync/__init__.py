"""How the weights move: sync by sync, along a coordinator's records, from one seal to the next.

`sync` tells one sync from send to apply. The `follower` runs the syncs that the records open, and
hands each that a record ends to the `log`, which holds the weights. `seals` moves the log's base to
each anchored seal, and `catch_up` gets there from any older state. `waiting` is the one rule for
how long anybody waits for the others.
"""
