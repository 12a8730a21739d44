"""Metrics, warnings, trackers and the report."""
