"""Starting a run, and changing it later.

`launch` signs a spec and publishes it with round 0; `amend` changes it from a future round. Both
first check it against the `limits` of the subnet and the Hub. `corpus` gets the data
ready, and `run_repo` uploads it. `commands` does either on a `Backend`.
"""
