"""`node run`: a miner or a validator on a real chain, Hub and transport.

`runtime` opens the `Backend` that it is handed, opens a port (`listening`), makes the start-up
`checks`, and builds one of the `roles` on the resulting peer.
"""
