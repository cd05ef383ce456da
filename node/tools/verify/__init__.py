"""`node verify`: replaying a sealed round from what is public.

`replay` makes the checks in order. `round_files` fetches the round from the Hub, `lineage` checks
the seals that lead to it, and `arithmetic` repeats the reduction and the outer step.
"""
