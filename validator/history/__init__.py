"""What a validator remembers of each miner, which seats, screening and pay all read. `entries`
is the stored record, `standing` adds up its audits, and `credit` says how much of a claim is
believed."""

from validator.history.entries import HISTORY_PERIODS, Entry, History, Record

__all__ = ["HISTORY_PERIODS", "Entry", "History", "Record"]
