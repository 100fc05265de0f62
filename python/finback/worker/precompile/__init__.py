"""Fills an empty compile cache on all cores, before the self-test and warm-up would fill it one kernel at a time."""
