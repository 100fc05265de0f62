"""The prefill side: runs a prompt once the decode side has room for it, and sends its pages as they are planned."""

import logging
import time
from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import zmq
from msgspec.structs import replace

from finback.config import Config
from finback.config.window import Pool, WindowShape, pages_for
from finback.messages import handover
from finback.messages.handover import NUM_SLOTS, Description, Parcel, RoomId
from finback.messages.identity import page_bytes
from finback.messages.requests import Finish, Generate, Refused, Sampling
from finback.scheduler.control import Controller
from finback.scheduler.core import Scheduler
from finback.scheduler.handover.network import Listener
from finback.scheduler.handover.side import HANDED_OVER, Half, Side, mismatch, room_of, unavailable
from finback.scheduler.kv_cache import RunningRequest
from finback.scheduler.workers import Workers

logger = logging.getLogger(__name__)

SLOTS_PER_PEER = NUM_SLOTS // 2  # so that one frozen decode server does not hold up the others
ROOM_IN_USE = Finish("abort", "bootstrap_room must differ from that of every other open request.", 400)
OTHER_PROMPT = Finish(
    "abort",
    "The two halves of the request have different prompts; give both servers the same tokenizer and chat template.",
    400,
)


@dataclass(eq=False)
class _Peer:
    name: bytes
    heard: float
    rooms: dict[int, RoomId] = field(default_factory=dict)  # of its open halves, by its keys
    num_slots: Counter[int] = field(default_factory=Counter)  # that it holds, by `dp_rank`
    untaken: dict[int, tuple[Parcel, float]] = field(default_factory=dict)  # by number, with when it went


@dataclass(eq=False, kw_only=True)
class _Sending(Half):
    arrived: float
    peer: _Peer | None = None  # while the other half is there
    peer_key: int = 0
    next_pages: dict[Pool, int] = field(default_factory=dict)  # the first index that is not packed yet
    num_parcels: int = 0  # that are not taken yet


@dataclass(frozen=True)
class _Early:
    """A decode half that came first."""

    peer: _Peer
    message: handover.Open
    arrived: float


@dataclass(frozen=True)
class _Refusal:
    """Of a half that will never come. It is kept until the other has, and at most for the timeout."""

    finish: Finish
    is_own: bool
    arrived: float


class PrefillSide(Side[_Sending]):
    def __init__(
        self,
        config: Config,
        scheduler: Scheduler,
        controller: Controller,
        workers: Workers,
        listener: Listener,
        groups: list[list[Description]],
    ) -> None:
        super().__init__(config, scheduler, controller, workers)
        self._listener = listener
        self._welcome = handover.Welcome(groups)
        self._shape = WindowShape.of(config)
        self._parcel_pages = {pool: _pages_per_slot(groups[0], pool) for pool in Pool}
        self._free_slots = [list(range(NUM_SLOTS)) for _ in groups]
        self._peers: dict[bytes, _Peer] = {}
        self._rooms: dict[RoomId, _Sending] = {}
        self._early: dict[RoomId, _Early] = {}
        self._refusals: dict[int, _Refusal] = {}  # by room number
        self._running: dict[int, _Sending] = {}  # by key, in order of admission
        self._num_sent = dict.fromkeys(Pool, 0)  # pages
        workers.poller.register(listener.socket, zmq.POLLIN)

    def submit(self, message: Generate) -> None:
        if (room := room_of(message)) in self._rooms:
            self._scheduler.refuse(message, ROOM_IN_USE)
            return
        half = self._rooms[room] = self._halves[message.key] = _Sending(message=message, arrived=time.monotonic())
        if early := self._early.pop(room, None):
            self._meet(half, early.peer, early.message)

    def pass_on(self, message: Refused) -> None:
        for room in message.rooms:
            self._note_refusal(room.number, message.finish, is_own=True)

    def follow(self) -> None:
        """A `Pack` goes right behind the plan that completes its pages, so the next step does not hold it up."""
        super().follow()
        for half in list(self._running.values()):
            if half.running and not half.running.request.ended:
                self._advance(half, half.running)

    def state(self) -> dict[str, Any]:
        return {
            "num_open": len(self._halves) + len(self._early),
            "num_peers": len(self._peers),
            "num_slots_in_use": sum(NUM_SLOTS - len(free) for free in self._free_slots),
            "num_pages": {pool.name.lower(): count for pool, count in self._num_sent.items()},
        }

    def _read(self) -> None:
        for name, message in self._listener.receive():
            if isinstance(message, handover.Hello):
                self._greet(name, message.version)
            elif peer := self._peers.get(name):
                peer.heard = time.monotonic()
                self._from_peer(peer, message)
            else:
                self._listener.send(name, handover.Bye(unavailable("The prefill server has dropped the link.")))

    def _greet(self, name: bytes, version: str) -> None:
        if refusal := mismatch(self._identity, replace(self._identity, version=version)):
            self._listener.send(name, handover.Bye(refusal))
        elif name not in self._peers:
            self._peers[name] = _Peer(name, time.monotonic())
            self._listener.send(name, self._welcome)

    def _from_peer(self, peer: _Peer, message: handover.ToPrefill) -> None:
        match message:
            case handover.Open():
                self._open(peer, message)
            case handover.Want(key) if key in peer.rooms:
                half = self._rooms[peer.rooms[key]]
                half.next_pages = {Pool.MAIN: message.first_page, Pool.WINDOW: message.first_window_page}
                self._start(half, replace(half.message, sampling=Sampling(max_new_tokens=0)))
            case handover.Taken(number) if number in peer.untaken:
                parcel, _ = peer.untaken.pop(number)
                self._free_slot(peer, parcel)
                if parcel.key in peer.rooms:
                    self._rooms[peer.rooms[parcel.key]].num_parcels -= 1
            case handover.Leave(key, finish) if key in peer.rooms:
                self._part(peer, key, finish)
            case handover.Absent(number, finish):
                self._note_refusal(number, finish, is_own=False)

    def _note_refusal(self, number: int, finish: Finish, *, is_own: bool) -> None:
        """If both servers have refused a request, nothing waits."""
        earlier = self._refusals.pop(number, None)
        if earlier is None or earlier.is_own == is_own:
            self._refusals[number] = _Refusal(finish, is_own, time.monotonic())

    def _open(self, peer: _Peer, message: handover.Open) -> None:
        half = self._rooms.get(message.room)
        if message.room in self._early or (half and half.peer):
            self._listener.send(peer.name, handover.Leave(message.key, ROOM_IN_USE))
            return
        peer.rooms[message.key] = message.room
        if half:
            self._meet(half, peer, message)
        else:
            self._early[message.room] = _Early(peer, message, time.monotonic())

    def _part(self, peer: _Peer, key: int, finish: Finish) -> None:
        """Forgets a decode half that needs no telling, and ends this side's half if that has come."""
        room = peer.rooms.pop(key)
        if not self._early.pop(room, None):
            self._rooms[room].peer = None
            self._end(self._rooms[room], finish)

    def _meet(self, half: _Sending, peer: _Peer, other: handover.Open) -> None:
        half.peer, half.peer_key = peer, other.key
        if refusal := mismatch(self._identity, other.identity):
            self._end(half, refusal)
        elif other.prompt != handover.prompt_digest(half.message):
            self._end(half, OTHER_PROMPT)
        else:
            self._listener.send(peer.name, handover.Met(other.key))

    def _admitted(self, half: _Sending, running: RunningRequest) -> None:
        self._running[half.message.key] = half

    def _retracted(self, half: _Sending) -> None:
        self._end(half, unavailable("The prefill server has retracted the request."))

    def _advance(self, half: _Sending, running: RunningRequest) -> None:
        """The decode side runs the prompt's last token again, so it needs the pages of all the others."""
        request, page_size = running.request, self._config.page_size
        planned, confirmed = self._group(running).lengths_of(running)
        if planned == running.start:  # only its first step waits for a hit from the host tier
            return
        if planned < request.prompt_length:
            self._pack(half, running, Pool.MAIN, running.pages[: planned // page_size], 0)
            return
        stop = pages_for(request.prompt_length - 1, page_size)
        is_packed = self._pack(half, running, Pool.MAIN, running.pages[:stop], 0)
        if self._config.model.window:
            first = max(running.window_start, self._shape.first_needed(request.prompt_length))  # which stay
            pages = list(running.window_pages)[first - running.window_start : stop - running.window_start]
            is_packed &= self._pack(half, running, Pool.WINDOW, pages, first)
        if is_packed and confirmed == planned and not half.num_parcels:
            self._complete(half, running)

    def _pack(self, half: _Sending, running: RunningRequest, pool: Pool, pages: Sequence[int], first: int) -> bool:
        """`pages` are the sequence's from index `first` on. Returns whether all that are wanted got a slot."""
        peer, dp_rank = half.peer, running.request.dp_rank
        assert peer is not None
        while (start := max(first, half.next_pages[pool])) < first + len(pages):
            if not self._free_slots[dp_rank] or peer.num_slots[dp_rank] == SLOTS_PER_PEER:
                return False
            stop = half.next_pages[pool] = min(start + self._parcel_pages[pool], first + len(pages))
            number, slot = next(self._numbers), self._free_slots[dp_rank].pop()
            parcel = Parcel(number, half.peer_key, pool, start, stop, dp_rank, slot)
            peer.num_slots[dp_rank] += 1
            half.num_parcels += 1
            pack = handover.Pack(number, pool, array("i", pages[start - first : stop - first]).tobytes(), slot)
            self._move(running, pack, partial(self._packed, peer, parcel))
        return True

    def _packed(self, peer: _Peer, parcel: Parcel, _: str) -> None:
        if parcel.key not in peer.rooms:
            self._free_slot(peer, parcel)
            return
        peer.untaken[parcel.number] = parcel, time.monotonic()
        self._num_sent[parcel.pool] += parcel.stop - parcel.start
        self._listener.send(peer.name, parcel)

    def _free_slot(self, peer: _Peer, parcel: Parcel) -> None:
        peer.num_slots[parcel.dp_rank] -= 1
        self._free_slots[parcel.dp_rank].append(parcel.slot)

    def _complete(self, half: _Sending, running: RunningRequest) -> None:
        """The prompt's logprobs go into the decode side's reply alone. A router joins those of the two replies."""
        request, peer = running.request, half.peer
        assert peer is not None
        done = handover.Done(half.peer_key, self._identity, running.hit, request.prompt_logprobs or [])
        self._listener.send(peer.name, done)
        request.prompt_logprobs = None
        self._part(peer, half.peer_key, HANDED_OVER)

    def _leave(self, half: _Sending, finish: Finish) -> None:
        del self._rooms[room_of(half.message)]
        self._running.pop(half.message.key, None)
        if half.peer:
            del half.peer.rooms[half.peer_key]
            theirs = finish if finish.status_code else unavailable("The request was aborted on the prefill server.")
            self._listener.send(half.peer.name, handover.Leave(half.peer_key, theirs))

    def _tick(self, now: float) -> None:
        limit, overdue = f"--disaggregation-timeout ({self._timeout:g} s)", now - self._timeout
        for peer in list(self._peers.values()):
            if not self._listener.send(peer.name, handover.Beat()):
                self._drop(peer, "The decode server has closed the connection.")
            elif peer.heard < overdue:
                self._drop(peer, f"The decode server was silent for {limit}.")
            elif any(sent < overdue for _, sent in peer.untaken.values()):
                self._drop(peer, f"The decode server did not take its pages within {limit}.")
        self._end_refused(overdue)
        for half in [half for half in self._halves.values() if not half.peer and half.arrived < overdue]:
            self._end(half, unavailable(f"No decode server asked for the request within {limit}."))
        for early in [early for early in self._early.values() if early.arrived < overdue]:
            self._end_early(early, unavailable(f"The request did not reach the prefill server within {limit}."))

    def _end_refused(self, overdue: float) -> None:
        """Ends the halves that wait for one which has been refused."""
        spent = {number for number, refusal in self._refusals.items() if refusal.arrived < overdue}
        for (number, _), half in list(self._rooms.items()):
            if not half.peer and (refusal := self._refusals.get(number)) and not refusal.is_own:
                self._end(half, refusal.finish)
                spent.add(number)
        for (number, _), early in list(self._early.items()):
            if (refusal := self._refusals.get(number)) and refusal.is_own:
                self._end_early(early, refusal.finish)
                spent.add(number)
        for number in spent:
            del self._refusals[number]

    def _end_early(self, early: _Early, finish: Finish) -> None:
        self._listener.send(early.peer.name, handover.Leave(early.message.key, finish))
        self._part(early.peer, early.message.key, finish)

    def _drop(self, peer: _Peer, reason: str) -> None:
        """The peer may still read the slots that this frees. It gets no `Done`, so it never uses what it finds."""
        logger.warning("%s", reason)
        del self._peers[peer.name]
        self._listener.send(peer.name, handover.Bye(unavailable(reason)))
        for parcel, _ in peer.untaken.values():
            self._free_slot(peer, parcel)
        for key in list(peer.rooms):
            self._part(peer, key, unavailable(reason))


def _pages_per_slot(ranks: list[Description], pool: Pool) -> int:
    return min(rank.slots.slot_bytes // max(page_bytes(rank.columns, pool), 1) for rank in ranks if rank.slots)
