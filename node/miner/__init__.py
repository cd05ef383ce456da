"""The miner's loop and its publishing."""
