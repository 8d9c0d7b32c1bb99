"""Where pairs of images and masks come from."""
