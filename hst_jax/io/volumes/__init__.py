"""Volume files: a module for each format, behind `files.open_volume`."""
