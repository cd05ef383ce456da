"""Checking work after it was merged. `sums` adds up a secret sample of the reducers' parts again."""
