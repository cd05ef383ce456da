"""Seeing a node: its status API."""
