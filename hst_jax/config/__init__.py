"""Defaults, presets and validation of an experiment's settings."""
