"""`node verify`: checking a sealed round against what is public.

`checks` makes the checks in order. `round_files` fetches the round from the Hub, and `lineage`
follows the seals that lead to it.
"""
