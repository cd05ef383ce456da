"""Seeing a node or a run: the status API, health checks, metrics and the dashboard."""
