"""A chain and a Hub on this machine, below the real clients, and the demo that uses them."""
