"""The prefix cache: a tree with one node for each full page, and the two pools that its pages come from."""

from collections import OrderedDict
from enum import IntEnum
from itertools import islice

from finback.scheduler.host_cache import HostCache

# Tails may push checkpoints out until there are this many of them for each checkpoint.
TAILS_PER_CHECKPOINT = 3


class Priority(IntEnum):
    """Why a cached window page is kept. Lower values are evicted first."""

    ORDINARY = 0  # the pool had no other use for it
    CHECKPOINT = 1  # one of the evenly spaced places to resume a long sequence from
    TAIL = 2  # where a prompt or a sequence ended, or where prompts part


class Node:
    """One page of tokens after those of its ancestors. A request uses a whole path from the root."""

    __slots__ = ("children", "hash", "page", "parent", "priority", "users", "window_page", "window_users")

    def __init__(self, parent: "Node | None", page_hash: bytes, page: int) -> None:
        self.parent = parent
        self.hash = page_hash
        self.children: dict[bytes, Node] = {}  # by hash
        self.page = page
        self.users = 0
        self.window_page = 0  # 0 if it has none
        self.window_users = 0
        self.priority = Priority.ORDINARY


class MainPool:
    """Pages 1 to `size`. Each is free, private to a request, or a node's; a node with no users is evictable."""

    def __init__(self, size: int, window: "WindowPool", host: HostCache | None) -> None:
        self.size = size
        self.root = Node(None, b"", 0)
        self.num_evicted = 0  # pages, to make room
        self._window = window
        self._host = host
        self._free = list(range(size, 0, -1))
        # Paths are released from the leaf up, so the oldest node here never has children.
        self._unused: OrderedDict[Node, None] = OrderedDict()

    @property
    def available(self) -> int:
        return len(self._free) + len(self._unused)

    def counts(self) -> dict[str, int]:
        return {"size": self.size, "free": len(self._free), "evictable": len(self._unused)}

    def allocate(self) -> int:
        if not self._free:
            self.make_room(1)
        return self._free.pop()

    def make_room(self, count: int) -> None:
        """Evicts until this many pages are free, if it can. Those that were evicted last are allocated first."""
        while len(self._free) < count and self._unused:
            if self._host is not None:
                for node in islice(self._unused, 1 + self._host.main.note_eviction()):
                    self._host.main.store(node.hash, node.page)
                    self._window.store(node)
            self._evict()
            self.num_evicted += 1

    def free(self, page: int) -> None:
        self._free.append(page)

    def acquire(self, node: Node) -> None:
        self._unused.pop(node, None)
        node.users += 1

    def release(self, node: Node) -> None:
        node.users -= 1
        if not node.users:
            self._unused[node] = None

    def insert(self, parent: Node, page_hash: bytes, page: int) -> Node:
        """Offers a computed page and acquires its node. It stays private if others already use an equal page."""
        node = parent.children.get(page_hash)
        if node is None:
            node = parent.children[page_hash] = Node(parent, page_hash, page)
        elif not node.users:
            self.free(node.page)
            node.page = page
        if self._host is not None and node.page == page:
            self._host.main.discard(page_hash)
        self.acquire(node)
        return node

    def flush(self) -> None:
        while self._unused:
            self._evict()

    def _evict(self) -> None:
        node, _ = self._unused.popitem(last=False)
        assert node.parent is not None and not node.children
        del node.parent.children[node.hash]
        self.free(node.page)
        if node.window_page:
            self._window.evict(node)


class WindowPool:
    """Window pages 1 to `size`. A node's window page is evicted apart from its main page."""

    def __init__(self, size: int, host: HostCache | None) -> None:
        self.size = size
        self._host = host
        self._free = list(range(size, 0, -1))
        self._unused: tuple[OrderedDict[Node, None], ...] = tuple(OrderedDict() for _ in Priority)

    @property
    def num_kept(self) -> int:
        """The evictable pages that are there on purpose."""
        return len(self._unused[Priority.CHECKPOINT]) + len(self._unused[Priority.TAIL])

    def counts(self) -> dict[str, int]:
        return {"size": self.size, "free": len(self._free), "evictable": sum(map(len, self._unused))}

    def allocate(self) -> int:
        ordinary, checkpoints, tails = self._unused
        if not self._free or (ordinary and self._is_being_copied(self._free[-1])):
            queue = ordinary or (checkpoints if len(checkpoints) * TAILS_PER_CHECKPOINT >= len(tails) else tails)
            if self._host is not None and queue is not ordinary:
                for node in islice(queue, 1 + self._host.window.note_eviction()):
                    self.store(node)
            self.evict(next(iter(queue)))
        return self._free.pop()

    def free(self, page: int) -> None:
        self._free.append(page)

    def acquire(self, node: Node) -> int:
        self._unused[node.priority].pop(node, None)
        node.window_users += 1
        return node.window_page

    def offer(self, node: Node, page: int) -> None:
        """Shares a request's computed page through its node, unless the node has one."""
        if not node.window_page:
            node.window_page, node.window_users = page, 1
            if self._host is not None and self._host.window.discard(node.hash):
                node.priority = Priority.CHECKPOINT

    def release(self, node: Node, page: int, priority: Priority) -> None:
        """Gives up a request's page for this node, and marks whichever page the node has as just used."""
        self.offer(node, page)
        if node.window_page == page:
            node.window_users -= 1
        else:
            self.free(page)
        self._unused[node.priority].pop(node, None)
        node.priority = max(node.priority, priority)
        if not node.window_users:
            self._unused[node.priority][node] = None

    def store(self, node: Node) -> None:
        """Puts the node's window page in the host tier, if it has one that is kept on purpose."""
        if self._host is not None and node.priority > Priority.ORDINARY:
            self._host.window.store(node.hash, node.window_page)

    def evict(self, node: Node) -> None:
        del self._unused[node.priority][node]
        self.free(node.window_page)
        node.window_page, node.priority = 0, Priority.ORDINARY

    def _is_being_copied(self, page: int) -> bool:
        return self._host is not None and self._host.window.last_copy[page] > self._host.num_done
