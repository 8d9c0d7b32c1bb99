"""Losses, the train step, the loop and checkpoints."""
