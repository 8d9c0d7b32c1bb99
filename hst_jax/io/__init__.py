"""One file in, an array with its geometry out, and back."""
