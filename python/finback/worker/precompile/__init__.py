"""Fills an empty compile cache on all cores. The self-test and warm-up would fill it one kernel at a time."""
