"""Node 0's end of the links between nodes. To the scheduler it is the workers of all the other nodes."""

import logging
import time
from contextlib import suppress
from dataclasses import dataclass

import msgspec
import zmq

from finback.config import Config
from finback.config.layout import node_ranks
from finback.messages.links import Link, waiting_frames, worker_address
from finback.messages.nodes import Beat, Drain, Forward, Hello, Stop, ToHub, ToRelay
from finback.nodes.agreement import describe_mismatch, shared_settings
from finback.nodes.security import describe_hub

logger = logging.getLogger(__name__)

BEAT_SECONDS = 0.2


class NodeError(RuntimeError):
    """Another node has failed, is lost or does not belong."""


@dataclass
class Peer:
    node_rank: int
    heard: float


class Hub:
    def __init__(self, config: Config, router: zmq.Socket, parent: Link[Stop], folder: str) -> None:
        self._config = config
        self._parent = parent
        self._router = router
        self._decoder = msgspec.msgpack.Decoder(ToHub)
        self._peers: dict[bytes, Peer] = {}  # by connection: a node that reconnects may have lost messages
        self._links: dict[int, Link[object]] = {
            rank: Link(router.context, worker_address(folder, rank), object, bind=False)
            for rank in range(config.ranks_per_node, config.num_ranks)
        }
        self._routes: dict[zmq.Socket, tuple[bytes, int]] = {}  # a link's peer and rank
        self._poller = zmq.Poller()
        self._started = self._last_beat = time.monotonic()

    def run(self) -> Stop:
        """Forwards messages until the parent says to stop, or raises `NodeError`."""
        logger.info("Waiting for the other nodes on %s", describe_hub(self._config))
        for socket in (self._router, self._parent.socket):
            self._poller.register(socket, zmq.POLLIN)
        while True:
            for socket, _ in self._poller.poll(int(BEAT_SECONDS * 1000)):
                if socket is self._router:
                    self._from_peers()
                elif socket in self._routes:
                    identity, rank = self._routes[socket]
                    for (message,) in waiting_frames(socket):
                        self._send_or_fail(identity, Forward(rank, message))
                elif stops := self._parent.drain():
                    return stops[0]
            if time.monotonic() - self._last_beat >= BEAT_SECONDS:
                self._watch()

    def announce(self, stop: Stop) -> None:
        for identity in self._peers:
            self._send(identity, stop)

    def _from_peers(self) -> None:
        for identity, *frames in waiting_frames(self._router):
            try:
                message = self._decoder.decode(frames[0])
            except (msgspec.DecodeError, RecursionError) as error:
                logger.warning("Dropped a malformed message from another node: %s", error)
                continue
            if peer := self._peers.get(identity):
                self._from_peer(peer, message)
            elif isinstance(message, Hello):
                self._admit(identity, message)

    def _from_peer(self, peer: Peer, message: ToHub) -> None:
        peer.heard = time.monotonic()
        if isinstance(message, Forward) and message.rank in node_ranks(self._config, peer.node_rank):
            self._links[message.rank].send_encoded(message.message)
        elif isinstance(message, Drain):
            self._parent.send(message)
        elif isinstance(message, Stop):
            raise NodeError(f"node {peer.node_rank}: {message.failure}")

    def _admit(self, identity: bytes, hello: Hello) -> None:
        """A node that is not needed is turned away alone. One that is needed and differs ends the launch."""
        node_rank, missing = hello.node_rank, self._missing()
        if node_rank not in missing:
            refusal = f"node 0 has no place for --node-rank {node_rank}; it awaits {missing or 'no node'}"
            logger.warning("Turned a node away: %s", refusal)
            self._send(identity, Stop(refusal))
            return
        self._peers[identity] = Peer(node_rank, time.monotonic())
        if mismatch := describe_mismatch(shared_settings(self._config), hello.settings, node_rank):
            raise NodeError(mismatch)
        for rank in node_ranks(self._config, node_rank):
            self._routes[self._links[rank].socket] = identity, rank
            self._poller.register(self._links[rank].socket, zmq.POLLIN)
        logger.info("Node %d has joined", node_rank)

    def _missing(self) -> list[int]:
        return sorted(set(range(1, self._config.nnodes)) - {peer.node_rank for peer in self._peers.values()})

    def _watch(self) -> None:
        now = self._last_beat = time.monotonic()
        config = self._config
        for identity, peer in list(self._peers.items()):
            if now - peer.heard > config.watchdog_timeout:
                limit = f"--watchdog-timeout ({config.watchdog_timeout:g} s)"
                raise NodeError(f"node {peer.node_rank} was silent for longer than {limit}")
            self._send_or_fail(identity, Beat())
        if now - self._started > config.dist_timeout and (missing := self._missing()):
            raise NodeError(
                f"node {', '.join(map(str, missing))} did not join within --dist-timeout ({config.dist_timeout:g} s); "
                f"check its log, and that it can reach {describe_hub(config)}"
            )

    def _send_or_fail(self, identity: bytes, message: ToRelay) -> None:
        if not self._send(identity, message):
            self._from_peers()  # its last words say more
            raise NodeError(f"the connection to node {self._peers[identity].node_rank} was lost; check its log")

    def _send(self, identity: bytes, message: ToRelay) -> bool:
        with suppress(zmq.ZMQError):
            self._router.send_multipart([identity, msgspec.msgpack.encode(message)], zmq.NOBLOCK)
            return True
        return False
