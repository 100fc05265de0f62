"""The main process of a node other than 0. It runs that node's workers, and to them it is the scheduler."""

import logging
import signal
import threading
import time
from contextlib import closing, suppress

import msgspec
import zmq

from finback.config import Config
from finback.config.layout import node_ranks
from finback.config.secret import SECRET_VARIABLE
from finback.messages.links import Link, waiting_frames, worker_address
from finback.messages.nodes import Beat, Drain, Forward, Hello, Stop, ToHub, ToRelay
from finback.messages.plans import Capacity, FromWorker
from finback.messages.processes import Processes
from finback.nodes.agreement import shared_settings
from finback.nodes.health import serve_health
from finback.nodes.hub import BEAT_SECONDS, NodeError
from finback.nodes.security import connect, describe_hub

logger = logging.getLogger(__name__)

WORKER_MODULE = "finback.worker"
LAST_WORDS_SECONDS = 1.0  # a failing worker's own message says more than its exit status


def run_node(config: Config) -> str | None:
    """Returns why the server failed, or nothing if node 0 was asked to stop."""
    context = zmq.Context()
    try:
        with closing(Processes(config)) as processes:
            if failure := Relay(config, context, processes).run():
                logger.error("Stopping: %s", failure)
            return failure
    finally:
        context.destroy()


class Relay:
    def __init__(self, config: Config, context: zmq.Context, processes: Processes) -> None:
        self._config = config
        self._processes = processes
        self._hub, self._disconnections = connect(context, config)
        self._decoder = msgspec.msgpack.Decoder(ToRelay)
        self._links: dict[int, Link[FromWorker]] = {
            rank: Link(context, worker_address(processes.folder, rank), FromWorker, bind=True)
            for rank in node_ranks(config, config.node_rank)
        }
        self._ranks = {link.socket: rank for rank, link in self._links.items()}
        self._loading = set(self._links)
        self._ready = threading.Event()
        self._poller = zmq.Poller()
        for socket in (self._hub, self._disconnections, *self._ranks):
            socket.sndtimeo = 0
            self._poller.register(socket, zmq.POLLIN)
        self._heard = time.monotonic()
        self._terminated: float | None = None  # when SIGTERM came

    def run(self) -> str | None:
        try:
            if stop := self._join():
                return stop.failure
            self._processes.spawn("worker", WORKER_MODULE)
            with serve_health(self._config, self._ready):
                return self._serve().failure
        except NodeError as error:
            self._send(Stop(str(error)))
            return str(error)
        except (KeyboardInterrupt, SystemExit):
            self._send(Stop("it was stopped by a signal"))
            raise

    def _join(self) -> Stop | None:
        config, hub = self._config, describe_hub(self._config)
        logger.info("Joining node 0 at %s", hub)
        self._send(Hello(config.node_rank, shared_settings(config)))
        if not self._poller.poll(int(config.dist_timeout * 1000)):
            raise NodeError(
                f"node 0 did not answer at {hub} within --dist-timeout ({config.dist_timeout:g} s); "
                "check its log and --dist-init-addr"
            )
        if not self._hub.poll(int(BEAT_SECONDS * 1000)):
            raise NodeError(f"{hub} closed the connection; check that {SECRET_VARIABLE} is the same as on node 0")
        return self._from_hub()

    def _serve(self) -> Stop:
        timeout = self._config.watchdog_timeout
        while True:
            if stop := self._forward_for(BEAT_SECONDS):
                return stop
            if self._terminated:
                self._ready.clear()
                self._send(Drain(self._config.node_rank))
                if time.monotonic() - self._terminated > self._config.shutdown_timeout + LAST_WORDS_SECONDS:
                    raise SystemExit(0)
            if faults := self._processes.faults():
                if stop := self._forward_for(LAST_WORDS_SECONDS):
                    return stop
                raise NodeError(faults)
            if time.monotonic() - self._heard > timeout:
                raise NodeError(f"node 0 was silent for longer than --watchdog-timeout ({timeout:g} s)")

    def _forward_for(self, seconds: float) -> Stop | None:
        self._send(Beat())
        deadline = time.monotonic() + seconds
        while (remaining := deadline - time.monotonic()) > 0:
            for socket, _ in self._poller.poll(1 + int(remaining * 1000)):
                if socket in self._ranks:
                    self._from_worker(self._ranks[socket])
                elif stop := self._from_hub():
                    return stop
                elif socket is self._disconnections:
                    raise NodeError("the connection to node 0 was lost; check its log")
        return None

    def _from_hub(self) -> Stop | None:
        for (frame,) in waiting_frames(self._hub):
            self._heard, message = time.monotonic(), self._decoder.decode(frame)
            if isinstance(message, Stop):
                return message
            if isinstance(message, Forward):
                self._links[message.rank].send_encoded(message.message)
        return None

    def _from_worker(self, rank: int) -> None:
        for (message,) in waiting_frames(self._links[rank].socket):
            self._send(Forward(rank, message))
            if rank in self._loading and isinstance(msgspec.msgpack.decode(message, type=FromWorker), Capacity):
                self._loading.remove(rank)
                if not self._loading:
                    self._ready.set()
                    signal.signal(signal.SIGTERM, self._terminate)
                    logger.info("Node %d is ready", self._config.node_rank)

    def _terminate(self, *_: object) -> None:
        """A supervisor may signal every node at once, and node 0 needs this one's ranks while it drains."""
        if self._terminated:
            raise SystemExit(0)
        self._terminated = time.monotonic()

    def _send(self, message: ToHub) -> None:
        with suppress(zmq.Again):  # the hub has refused the handshake, which `_join` reports
            self._hub.send(msgspec.msgpack.encode(message))
