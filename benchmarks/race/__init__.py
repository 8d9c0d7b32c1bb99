"""Our best recipe against segmentation_models.pytorch's U-Net, given equal time: `make race`."""
