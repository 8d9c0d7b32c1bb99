"""Evaluations beside one another, and beside the papers' figures."""
