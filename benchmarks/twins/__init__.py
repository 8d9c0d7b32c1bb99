"""Both papers' models in plain PyTorch, as the peer for speed and as an independent check.

They take the `model` section of a config, without ablations, and import nothing of hst_jax.
"""
