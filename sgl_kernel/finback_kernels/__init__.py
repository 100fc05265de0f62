"""finback's ops, a folder for each family. `NAME.py` has the PyTorch twins, and `NAME_gpu.py` their kernels."""
