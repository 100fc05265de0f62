"""What the kernels of all families share: the compiler, the launcher, a card's features, and common device code."""
