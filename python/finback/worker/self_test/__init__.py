"""Compares the kernels that a launch will use with their twins. See docs/doctor.md."""
