"""What is learnt of a data set, and checked, before training."""
