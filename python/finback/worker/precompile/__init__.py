"""Fills an empty compile cache on all cores, ahead of the self-test and warm-up, which would fill it one kernel at a time."""
