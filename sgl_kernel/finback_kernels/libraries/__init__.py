"""Other projects' kernels, which serve some ops on Blackwell, and what adapts our tensors to them."""
