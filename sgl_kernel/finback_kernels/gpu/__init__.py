"""What the kernels of all families share: the compiler, the launcher, and common device code."""
