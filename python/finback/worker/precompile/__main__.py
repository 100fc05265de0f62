"""`python -m finback.worker.precompile <folder>`: traces warm-up without memory, and compiles what it would launch."""

import os

from finback.messages.child import start_child


def main() -> None:
    config, _ = start_child("precompiler")
    from finback.worker.precompile.tracing import compile_kernels  # imports torch

    compile_kernels(config)
    os._exit(0)  # nothing is left to save, and unloading torch takes a second


if __name__ == "__main__":
    main()
