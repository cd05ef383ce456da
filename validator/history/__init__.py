"""What a validator remembers of each miner, which seats and pay both read. `vesting` derives the
rate of audits and the time of vesting, and `accounts` keeps the books by that rule."""

from validator.history.accounts import History

__all__ = ["History"]
