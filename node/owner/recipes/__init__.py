"""Presets, and readers of other trainers' configs."""
