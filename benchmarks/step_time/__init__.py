"""Our train step against its PyTorch twin's: `make bench`."""
