"""The only code that knows the formats of spec versions 1 and 2, in which a round was one sync.

`spec` brings a spec up to date. `messages` opens old seals and verdicts, and `run` an old run, for
those who only read. `weights` recovers an old run's last state, with `outer_step` where it must be
replayed, and `first_seal` makes the run that goes on from it. `home` moves a node's files along,
and `history` a validator's accounts.
"""
