"""What an open HTTP request holds of the whole server's."""

from collections import Counter
from hashlib import blake2b

from finback.errors import RequestError, ServingError
from finback.messages.peers import ClaimRids
from finback.tokenizer.client import DUPLICATE_RID
from finback.tokenizer.limits import Limit
from finback.tokenizer.peers import Peers


class Reservation:
    """A share of the queue's limits, and its rids. It belongs to the event loop."""

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._own: Counter[str] = Counter()
        self._digests: list[bytes] = []

    def take(self, limit: Limit, amount: int) -> None:
        """Adds before it looks, so that two processes cannot both take the last of the room."""
        ledger = self._peers.ledger
        ledger.add(limit.unit, amount)
        if ledger.total(limit.unit) > limit.size:
            ledger.add(limit.unit, -amount)
            raise ServingError(f"the queue is full: open requests may hold {limit.size} {limit.unit}; retry later")
        self._own[limit.unit] += amount

    def give_back(self, limit: Limit, amount: int) -> None:
        self._peers.ledger.add(limit.unit, -amount)
        self._own[limit.unit] -= amount

    async def take_rids(self, rids: list[str]) -> None:
        digests = [blake2b(rid.encode(), digest_size=16).digest() for rid in rids]
        if not await self._peers.ask_primary(ClaimRids(digests)):
            raise RequestError("rid", DUPLICATE_RID)
        self._digests += digests

    def close(self) -> None:
        for unit, amount in self._own.items():
            self._peers.ledger.add(unit, -amount)
        if self._digests:
            self._peers.release_rids(self._digests)
