"""What anyone can find out about a run, with no wallet: why a miner earns what it does, and whether
a round's arithmetic is right."""
