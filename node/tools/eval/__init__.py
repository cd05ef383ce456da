"""Judging a checkpoint, and letting it write."""
