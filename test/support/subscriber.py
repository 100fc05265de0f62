"""A router's view of a prefix cache, rebuilt from its KV cache events. It knows the wire format alone."""

import hashlib
import struct

import msgspec


def sglang_hashes(ids, block_size):
    """Those that a router computes for a prompt's blocks."""
    hashes, digest = [], b""
    for start in range(0, len(ids) - block_size + 1, block_size):
        digest = hashlib.sha256(digest + struct.pack(f"<{block_size}I", *ids[start : start + block_size])).digest()
        hashes.append(int.from_bytes(digest[:8], "big", signed=True))
    return hashes


class Index:
    def __init__(self):
        self.blocks = {}  # by hash: its parent's hash, its tokens and its salt
        self.num_removed = 0

    def apply_batch(self, payload):
        """Returns its `dp_rank`."""
        timestamp, events, dp_rank = msgspec.msgpack.decode(payload)
        assert isinstance(timestamp, float)
        for event in events:
            self.apply(event)
        return dp_rank

    def apply(self, event):
        match event:
            case {"type": "BlockStored", "parent_block_hash": parent, "block_size": size, "lora_id": None}:
                assert len(event["token_ids"]) == size * len(event["block_hashes"]) > 0
                for index, block in enumerate(event["block_hashes"]):
                    assert block not in self.blocks and (parent is None or parent in self.blocks)
                    self.blocks[block] = parent, event["token_ids"][index * size :][:size], event.get("cache_salt")
                    parent = block
            case {"type": "BlockRemoved", "block_hashes": blocks}:
                for block in blocks:
                    del self.blocks[block]
                    assert all(parent != block for parent, *_ in self.blocks.values()), "a block left before its child"
                self.num_removed += len(blocks)
            case _:
                assert event == {"type": "AllBlocksCleared"}
                self.blocks.clear()

    def overlap(self, ids, block_size, salt=None):
        """The tokens of a prompt that are cached, found by their ids."""
        last, length = None, 0
        while True:
            wanted = last, ids[length : length + block_size], salt
            last = next((block for block, content in self.blocks.items() if content == wanted), None)
            if last is None:
                return length
            length += block_size
