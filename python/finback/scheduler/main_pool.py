"""The main pool's pages: which are free, which the prefix cache has, and which of those go to the host tier."""

from array import array
from collections.abc import Container, Iterator
from itertools import chain, islice

from finback.messages.hashes import HASH_BYTES
from finback.scheduler.free_list import FreeList, Pages
from finback.scheduler.host_cache import HostPool
from finback.scheduler.kv_events import EventLog
from finback.scheduler.radix import Node, Queue, new_root
from finback.scheduler.window_pool import WindowPool

# The most that one admission evicts between two steps: a millisecond or two of work.
NODES_AT_ONCE, PAGES_AT_ONCE = 32, 4096


class MainPool:
    """Pages 1 to `size`. Each is free, private to a request, or a node's; a node with no users is evictable.

    With a host tier, such a node is first stored there, then loses its device pages, and at last its host pages,
    each from its end. A node that is used again gives its host pages back.
    """

    def __init__(self, size: int, window: WindowPool, host: HostPool | None, events: EventLog | None) -> None:
        self.size = size
        self.num_evicted = 0  # pages, to make room
        self._window = window
        self._host = host
        self._events = events
        self._start_empty()

    @property
    def available(self) -> int:
        return self._free.num_pages + self._unused.num_pages + self._stored.num_pages

    def counts(self) -> dict[str, int]:
        return {"size": self.size, "free": self._free.num_pages, "evictable": self.available - self._free.num_pages}

    def allocate(self, count: int) -> Pages:
        if self._free.num_pages < count:
            self.make_room(count)
        return self._free.take(count)

    def allocate_one(self) -> int:
        if not self._free.num_pages:
            self.make_room(1)
        return self._free.take_one()

    def free(self, pages: Pages) -> None:
        self._free.give(pages)

    def make_room(self, count: int) -> None:
        """Evicts until this many pages are free, if it can. Those that were evicted last are allocated first."""
        while (missing := count - self._free.num_pages) > 0 and (self._stored.oldest or self._unused.oldest):
            if self._host is not None and self._stored.num_pages < missing + self._host.write_ahead:
                self._store(missing + 2 * self._host.write_ahead - self._stored.num_pages, self._host)
            self._evict(self._stored if self._stored.oldest else self._unused, missing)

    def make_room_gradually(self, count: int, hashes: bytearray, num_hit: int) -> bool:
        """Returns whether a sequence of `count` pages can be had with little eviction. If not, evicts a little.

        Its first `num_hit` pages are cached, and go last.
        """
        if count <= self._free.num_pages:
            return True
        for node, num_common in reversed(self.root.walk(hashes, 0, num_hit)):
            count -= min(num_common, len(node.pages))
            if node.queue is not None:
                node.queue.add(node)
        victims = islice(chain(self._stored, self._unused), NODES_AT_ONCE)
        reachable = self._free.num_pages + min(sum(len(node.pages) for node in victims), PAGES_AT_ONCE)
        if count <= reachable:
            return True
        self.make_room(reachable)
        return False

    def acquire(self, hashes: bytearray, num_pages: int) -> list[Node]:
        """Takes the nodes of a sequence's first pages, which are cached. `load` must follow."""
        return [self._acquire(node, count) for node, count in self.root.walk(hashes, 0, num_pages)]

    def load(self, path: list[Node], num_further: int) -> None:
        """Brings back what the device lacks of a path, and makes room for `num_further` pages after it.

        The pages that this evicts are all stored first, in one copy.
        """
        if self._host is None:
            return
        stored = [(node, node.host_pages[len(node.pages) :]) for node in path if node.host_pages is not None]
        sources = array("i", b"".join(host_pages for _, host_pages in stored))
        if sources:
            # The first victims were stored ahead. They are left free for the decoding requests, which then do not wait.
            self.make_room(len(sources) + num_further + self._host.write_ahead)
            self._host.load(sources, pages := self.allocate(len(sources)))
            start = 0
            for node, host_pages in stored:
                node.pages += pages[start : start + len(host_pages)]
                start += len(host_pages)
        for node, _ in stored:
            self._free_host_pages(node)

    def insert(self, leaf: Node, hashes: bytearray, start: int, pages: Pages, private: Pages) -> Node:
        """Offers computed pages from index `start` on, and returns the new end of a path that ended at `leaf`.

        A page is added to `private` if others already use an equal one. It replaces an equal one that nobody uses.
        """
        if leaf.children:
            for node, count in leaf.walk(hashes, start, start + len(pages)):
                leaf = self._acquire(node, count)
                if leaf.users > 1:
                    private += pages[:count]
                else:
                    self.free(leaf.pages)
                    self._free_host_pages(leaf)
                    leaf.pages = pages[:count]
                start, pages = start + count, pages[count:]
        if not pages:
            return leaf
        own_hashes = hashes[start * HASH_BYTES : (start + len(pages)) * HASH_BYTES]
        if leaf.users == 1 and not leaf.children:
            leaf.hashes += own_hashes
            leaf.pages += pages
            return leaf
        leaf = Node(leaf, own_hashes, pages)
        leaf.users = 1
        return leaf

    def lend_host_pages(self, prefix: bytearray, count: int) -> Pages:
        """For at most `count` pages that follow those with these hashes, none of which is dropped to make room."""
        assert self._host is not None
        path = [node for node, _ in self.root.walk(prefix, 0, len(prefix) // HASH_BYTES)]
        _touch(path)
        self._make_host_room(count, self._host, spared=path)
        return self._host.lend(count)

    def adopt(self, hashes: bytearray, host_pages: Pages) -> int:
        """Caches a sequence's last pages, which the store has filled. Returns how many of them the tree lacked.

        The others are freed. So are all of them, if a page before them has left the tree meanwhile.
        """
        assert self._host is not None
        num_pages = len(hashes) // HASH_BYTES
        steps = self.root.walk(hashes, 0, num_pages)
        num_new = num_pages - sum(count for _, count in steps)
        if not 0 < num_new <= len(host_pages):
            self._host.free(host_pages)
            return 0
        path = [self._split(node, count) for node, count in steps]
        leaf = Node(path[-1] if path else self.root, hashes[-num_new * HASH_BYTES :], array("i"))
        leaf.host_pages = host_pages[-num_new:]
        self._host.free(host_pages[:-num_new])
        self._on_host.add(leaf)
        _touch(path)
        return num_new

    def release(self, leaf: Node) -> None:
        """Gives up the path that ends there."""
        node = leaf
        while node.parent is not None:
            node.users -= 1
            if not node.users:
                self._unused.add(node)
            node = node.parent

    def flush(self) -> Iterator[None]:
        """Empties a pool that nobody uses, at once. The old tree is freed as the result is iterated."""
        queues = self._on_host, self._stored, self._unused
        self._start_empty()
        if self._events:
            self._events.cleared()
        return _dismantle(queues)

    def _start_empty(self) -> None:
        self.root = new_root()
        self._free = FreeList(self.size)
        self._unused, self._stored, self._on_host = Queue(), Queue(), Queue()

    def _acquire(self, node: Node, count: int) -> Node:
        """Returns the node of the first `count` pages."""
        node = self._split(node, count)
        if node.queue is not None:
            node.queue.remove(node)
        node.users += 1
        return node

    def _split(self, node: Node, count: int) -> Node:
        """Returns the node of the first `count` pages. A new one is the last to leave the old one's queue."""
        if count == node.num_pages:
            return node
        head = node.split(count)
        if node.queue is not None:
            node.queue.add(head)
        if node.queue is self._stored and not node.pages:
            self._on_host.add(node)
        return head

    def _shorten(self, node: Node, count: int) -> None:
        if self._events:
            self._events.removed(node.hashes[-count * HASH_BYTES :])
        node.shorten(count)

    def _evict(self, queue: Queue, limit: int) -> None:
        """Frees at most `limit` device pages of the queue's oldest node."""
        node = queue.oldest
        assert node is not None
        count = min(limit, len(node.pages))
        first = len(node.pages) - count
        self._window.evict_with(node.hashes[first * HASH_BYTES : len(node.pages) * HASH_BYTES])
        self._free.give(node.pages[first:][::-1])
        del node.pages[first:]
        queue.num_pages -= count
        self.num_evicted += count
        if node.host_pages is None:
            self._shorten(node, count)
        elif not node.pages:
            self._on_host.add(node)

    def _store(self, wanted: int, host: HostPool) -> None:
        """Copies the next victims to the host tier, as far as that has or can make room."""
        while wanted and (node := self._unused.oldest):
            count = min(wanted, len(node.pages))
            self._make_host_room(count, host)
            if not (count := min(count, host.num_free)):
                return
            if count < len(node.pages):
                self._unused.add(node.split(len(node.pages) - count), as_oldest=True)
            node.host_pages = host.store(node.pages)
            self._window.store_with(node.hashes)
            self._stored.add(node)
            wanted -= count

    def _make_host_room(self, count: int, host: HostPool, spared: Container[Node] = ()) -> None:
        while (missing := count - host.num_free) > 0 and (node := self._on_host.oldest) and node not in spared:
            assert node.host_pages is not None
            dropped = node.host_pages[-missing:]
            del node.host_pages[-missing:]
            host.free(dropped)
            self._shorten(node, len(dropped))

    def _free_host_pages(self, node: Node) -> None:
        if self._host is not None and node.host_pages is not None:
            self._host.free(node.host_pages)
            node.host_pages = None


def _touch(path: list[Node]) -> None:
    """Makes a path's unused nodes the last of their queues."""
    for node in reversed(path):
        if node.queue is not None:
            node.queue.add(node)


def _dismantle(queues: tuple[Queue, ...]) -> Iterator[None]:
    """Leaves go first, so that dropping a node frees that one alone."""
    for queue in queues:
        while node := queue.oldest:
            node.shorten(node.num_pages)
            yield
