"""Peers that fail or cheat on purpose, for `node demo --add`, the tests and the benchmarks.

`miners` has those that crash, stall, idle or send NaNs, and starts any kind as a process. `cheats`
defines the ways to be paid without working, and `cheating` builds a real miner from each. `liars`
are coordinators.
"""
