"""hst-jax against nnU-Net 2D and segmentation_models.pytorch's U-Net in equal time: `make race`."""
