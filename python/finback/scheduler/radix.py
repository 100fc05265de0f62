"""The prefix cache's tree. A node is a run of pages in flat buffers, so no work or object is needed for each page."""

from array import array
from bisect import bisect_left
from collections.abc import Iterator

from finback.messages.hashes import HASH_BYTES
from finback.scheduler.free_list import Pages


class Node:
    """Consecutive pages, after those of its ancestors. A request uses whole nodes, on a path from the root."""

    __slots__ = ("children", "hashes", "host_pages", "newer", "older", "pages", "parent", "queue", "users")

    def __init__(self, parent: "Node | None", hashes: bytearray, pages: Pages) -> None:
        self.parent = parent
        self.hashes = hashes  # of each page
        self.pages = pages  # those of the first that are on the device: all, unless the host tier has the node
        self.host_pages: Pages | None = None  # for each page, if it has
        self.children: dict[bytes, Node] = {}  # by the hash of their first page
        self.users = 0
        self.queue: Queue | None = None  # where it waits for eviction, if it has no users
        self.older: Node | None = None  # its neighbours there
        self.newer: Node | None = None
        if parent is not None:
            parent.children[self.key] = self

    @property
    def key(self) -> bytes:
        return bytes(self.hashes[:HASH_BYTES])

    @property
    def num_pages(self) -> int:
        return len(self.hashes) // HASH_BYTES

    def walk(self, hashes: bytearray, start: int, stop: int) -> list[tuple["Node", int]]:
        """The nodes below this one that have a sequence's pages `start:stop`, with how many of them each has.

        `hashes` are the sequence's, from its first page. Only the last node may go on with other pages.
        """
        path: list[tuple[Node, int]] = []
        node, offset, end = self, start * HASH_BYTES, stop * HASH_BYTES
        while offset < end and (child := node.children.get(bytes(hashes[offset : offset + HASH_BYTES]))):
            node = child
            if not hashes.startswith(node.hashes, offset, end):
                return [*path, (node, node._num_common(hashes, offset, end))]
            path.append((node, len(node.hashes) // HASH_BYTES))
            offset += len(node.hashes)
        return path

    def split(self, count: int) -> "Node":
        """Gives its first `count` pages to a new parent, which has the same users and is in no queue."""
        head = Node(self.parent, self.hashes[: count * HASH_BYTES], self.pages[:count])
        head.users = self.users
        del self.hashes[: count * HASH_BYTES], self.pages[:count]
        if self.host_pages is not None:
            head.host_pages = self.host_pages[:count]
            del self.host_pages[:count]
        if self.queue is not None:
            self.queue.num_pages -= len(head.pages)
        self.parent, head.children[self.key] = head, self
        return head

    def shorten(self, count: int) -> None:
        """Forgets the last `count` pages of a leaf, and leaves the tree with the last of all."""
        assert self.parent is not None and self.queue is not None and not self.children
        if count * HASH_BYTES == len(self.hashes):
            del self.parent.children[self.key]
            self.queue.remove(self)
        del self.hashes[-count * HASH_BYTES :]

    def _num_common(self, hashes: bytearray, offset: int, end: int) -> int:
        """With `hashes[offset:end]`. Hashes are chained, so once two differ, all the later ones do."""

        def differs(index: int) -> bool:
            start = index * HASH_BYTES
            return not hashes.startswith(self.hashes[start : start + HASH_BYTES], offset + start, end)

        return bisect_left(range(self.num_pages), True, key=differs)


class Queue:
    """Nodes with no users, in the order of their eviction. A node comes after those below it.

    It is a linked list, because an `OrderedDict` of this size stalls for tens of milliseconds whenever it is rebuilt.
    """

    def __init__(self) -> None:
        self.oldest: Node | None = None
        self._newest: Node | None = None
        self.num_pages = 0  # on the device

    def __iter__(self) -> Iterator[Node]:
        node = self.oldest
        while node is not None:
            yield node
            node = node.newer

    def add(self, node: Node, *, as_oldest: bool = False) -> None:
        """Takes the node from wherever it waits now."""
        if node.queue is not None:
            node.queue.remove(node)
        older, newer = (None, self.oldest) if as_oldest else (self._newest, None)
        self._link(older, node)
        self._link(node, newer)
        node.queue = self
        self.num_pages += len(node.pages)

    def remove(self, node: Node) -> None:
        self._link(node.older, node.newer)
        node.queue = node.older = node.newer = None
        self.num_pages -= len(node.pages)

    def _link(self, older: Node | None, newer: Node | None) -> None:
        if older is None:
            self.oldest = newer
        else:
            older.newer = newer
        if newer is None:
            self._newest = older
        else:
            newer.older = older


def new_root() -> Node:
    return Node(None, bytearray(), array("i"))
