"""Checking work after it was merged.

`sums` adds up a secret sample of the reducers' parts again. The `auditor` lays each member's trace
along the records (`past`, `path`), works out what it has earned (`claims`), and draws from those
samples. `replays` takes the draws in turn, and `replay` repeats one. A failure is `evidence`,
and goes to the other validators as one of the `accusations`.
"""
