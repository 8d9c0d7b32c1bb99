"""All that a run folder holds."""
