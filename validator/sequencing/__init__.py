"""Putting syncs in order. The `sequencer` writes the records, and `planning` says who is seated,
who reduces and who is waited for."""
