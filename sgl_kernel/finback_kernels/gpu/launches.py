"""Tells an observer which of our kernels are launched."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import triton

from finback_kernels.gpu import nvrtc

# Takes a CUDA C++ file's or a Triton function's name, and the variant. That is None while a file is only being loaded.
Watcher = Callable[[str, Hashable], None]


def short_name(function: str) -> str:
    return function.strip("_").removesuffix("_kernel")


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    def on_triton_launch(metadata: Any) -> None:
        launch = metadata.get()
        watcher(short_name(launch["name"]), launch["function"])

    nvrtc.watchers.append(watcher)
    triton.knobs.runtime.launch_enter_hook.add(on_triton_launch)
    try:
        yield
    finally:
        triton.knobs.runtime.launch_enter_hook.remove(on_triton_launch)
        nvrtc.watchers.remove(watcher)
