"""Commands that look at a run or a machine from outside, one module or package each.

`doctor` and `bench` examine this machine. `explain`, `verify` and `pages` check what a run has
published. `download` fetches its model, and `eval` scores it. The command line prints the results.
"""
