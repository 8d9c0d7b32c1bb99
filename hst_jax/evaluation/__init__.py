"""Metrics, protocols, statistics and the report."""
