"""The models, their registry and their pretrained weights."""
