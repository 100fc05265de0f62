"""Keeps weights out of the gaps in torch's GPU allocator, so that the cache gets that memory.

A weight that lands in a segment cut for a larger temporary keeps all of it from going back to the driver. Each stream
has segments of its own, so weights are moved to a stream that allocates nothing else.
"""

from typing import Any

import torch

from finback_kernels.op import tensors_in

_FULL_ENOUGH = 0.995  # a table that is too large to be held twice has a segment of its own size, and stays


class Packer:
    """A tensor moves together with its views. Nothing may hold its address yet."""

    def __init__(self, device: torch.device) -> None:
        has_segments = device.type == "cuda" and torch.cuda.get_allocator_backend() == "native"
        self._stream = torch.cuda.Stream(device) if has_segments else None

    def move(self, tree: Any) -> None:
        """For the bulk of the weights, as each is made: gaps must not add up during the load either."""
        if self._stream is None:
            return
        self._stream.wait_stream(torch.cuda.current_stream())
        with self._stream:
            for tensor in tensors_in(tree):
                storage = tensor.untyped_storage()
                storage.resize_(storage.nbytes())  # allocates anew, and copies
        self._stream.synchronize()

    def sweep(self, model: Any) -> None:
        """Moves whatever lies in a segment with gaps, and releases one segment before it starts on the next."""
        if self._stream is None:
            return
        by_address = {tensor.untyped_storage().data_ptr(): tensor for tensor in tensors_in(model)}
        torch.cuda.empty_cache()
        for segment in torch.cuda.memory_snapshot():
            if not segment["is_expandable"] and segment["allocated_size"] < _FULL_ENOUGH * segment["total_size"]:
                self.move([by_address.get(block["address"]) for block in segment["blocks"]])
                torch.cuda.empty_cache()
