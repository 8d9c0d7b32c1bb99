"""The contract that encoders keep, and the encoders that belong to no one model."""
