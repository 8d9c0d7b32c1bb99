"""Loading stored weights, prediction and export."""
