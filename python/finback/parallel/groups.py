"""The groups that a rank belongs to, and its share of what they divide."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch.distributed import ProcessGroup

from finback.parallel.links import Links
from finback.parallel.megamoe import MegaMoePool
from finback.parallel.symmetric import CustomAllReduce


class Share(NamedTuple):
    """Part `number` of `size` equal parts."""

    number: int
    size: int

    def block(self, total: int) -> int:
        """The length of a part, once `total` is padded to divide."""
        return -(-total // self.size)

    def span(self, total: int) -> slice:
        """This part without its padding, which leaves the last parts short or empty."""
        block = self.block(total)
        return slice(min(self.number * block, total), min((self.number + 1) * block, total))


WHOLE = Share(0, 1)


@dataclass(frozen=True)
class Group:
    """Ranks that make the same collective calls in the same order. `rank` is this one's place among them."""

    rank: int = 0
    size: int = 1
    process_group: ProcessGroup | None = None
    custom_all_reduce: CustomAllReduce | None = None

    @property
    def share(self) -> Share:
        return Share(self.rank, self.size)

    @property
    def is_last(self) -> bool:
        return self.rank == self.size - 1

    @property
    def reduces(self) -> bool:
        """Whether an all-reduce does anything. In a group of one it does under `--loopback-ranks`."""
        return self.size > 1 or self.custom_all_reduce is not None


@dataclass(frozen=True)
class Ranks:
    """One rank's view of the others. A replica is a grid: `attention` is this rank's row, and `dp` its column.

    A pipeline has such a grid for each stage, and `node` too stays within this rank's stage.
    """

    replica: Group
    attention: Group  # works on the same token rows, each rank with its own heads
    dp: Group  # one rank of each attention group
    node: Group  # of all replicas; for host tensors
    server: Group  # likewise, on all nodes
    experts: Share = WHOLE  # which experts it holds
    expert_width: Share = WHOLE  # which slice of each
    dispatches: bool = False  # `megamoe`: rows travel to their experts' ranks
    megamoe_pool: MegaMoePool | None = None  # for that, if the replica has symmetric memory
    per_device: int = 1  # the ranks that divide its GPU's memory, or the host's
    links_at_start: Links = field(default_factory=Links)
    pipeline: Group = field(default_factory=Group)  # the ranks at its place in every stage; it has no process group
    with_previous: Group = field(default_factory=Group)  # of those, the pair that it receives in
    with_next: Group = field(default_factory=Group)  # and the pair that it sends in

    @property
    def links(self) -> Links:
        """What serves the all-reduce, and the exchange of the layers that have been loaded."""
        start = self.links_at_start
        return start if self.megamoe_pool is None else Links(start.all_reduce, self.megamoe_pool.amend(start.exchange))


ALONE = Ranks(Group(), Group(), Group(), Group(), Group())
