"""Scores as words, tables and a page."""
