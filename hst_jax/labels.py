"""What the numbers in a map of labels mean, in every part of the library."""

IGNORE = 255  # a pixel that counts for nothing, in a loss or a score
