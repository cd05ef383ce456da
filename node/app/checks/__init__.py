"""Checking a set-up before it costs money, and measuring what it would contribute."""
