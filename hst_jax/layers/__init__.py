"""Flax blocks that the models share."""
