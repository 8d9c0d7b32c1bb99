"""One command that proves a GPU: `make gpu-check`."""
