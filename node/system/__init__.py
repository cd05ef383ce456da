"""The process and its machine.

`settings` holds what the operator chose, from flags, `configuration` files and GPU `providers`.
`home` is the folder for all state, `keys` opens the wallet, and `backend` the chain and the Hub.
`logs` pass through `redaction`, `serving` binds HTTP ports, and `signals` ends the process.
`quotas` reads what a container may use.
"""
