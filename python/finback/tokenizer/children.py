"""Node 0's children: the scheduler, the workers, and the hub if there are other nodes."""

import subprocess
from contextlib import suppress

import zmq

from finback.config import Config
from finback.config.secret import read_secret
from finback.messages.frontends import FromFrontend
from finback.messages.links import Link, encode_checked, frontend_address, hub_address
from finback.messages.nodes import Drain, Stop, ToParent
from finback.messages.processes import Processes
from finback.messages.requests import ToTokenizer

# The slowest to start goes first.
MODULES = {"worker": "finback.worker", "scheduler": "finback.scheduler"}
FAREWELL_SECONDS = 2.0  # for the hub to tell the other nodes why the server ends


class SchedulerLink:
    """Tokenizer process `index`'s link to the scheduler. Only process 0 watches and ends other processes."""

    def __init__(self, folder: str, index: int) -> None:
        self.folder = folder
        self.index = index
        self._context = zmq.Context()
        self.link: Link[ToTokenizer] = Link(self._context, frontend_address(folder, index), ToTokenizer, bind=True)
        self.link.socket.sndtimeo = 0

    def send(self, message: FromFrontend) -> None:
        self.link.send_encoded(encode_checked(message))

    def faults(self) -> str:
        return ""

    def hub_failure(self) -> str | None:
        return None

    def close(self, failure: str | None = None) -> None:
        self._context.destroy(linger=0)


class ChildProcesses(SchedulerLink):
    """The processes, and the link to the scheduler."""

    def __init__(self, config: Config) -> None:
        if config.nnodes > 1:
            read_secret()
        self._processes = Processes(config)
        self.leaving_node: int | None = None  # one that has had SIGTERM
        self._hub: Link[ToParent] | None = None
        self._hub_failure: str | None = None
        folder = self._processes.folder
        try:
            super().__init__(folder, 0)
            for name, module in MODULES.items():
                self._processes.spawn(name, module)
            if config.nnodes > 1:
                self._hub = Link(self._context, hub_address(folder), ToParent, bind=True)
                self._hub.socket.sndtimeo = 0
                self._processes.spawn("hub", "finback.nodes")
        except BaseException:
            self.close()
            raise

    def faults(self) -> str:
        """Says which children or nodes have ended or are frozen. Empty while all run."""
        return self.hub_failure() or self._processes.faults()

    def hub_failure(self) -> str | None:
        for message in self._hub.drain() if self._hub else ():
            if isinstance(message, Drain):
                self.leaving_node = message.node_rank
            else:
                self._hub_failure = message.failure
        return self._hub_failure

    def close(self, failure: str | None = None) -> None:
        hub, self._hub = self._hub, None
        if hub and "hub" in self._processes.by_name:
            with suppress(zmq.Again, subprocess.TimeoutExpired):
                hub.send(Stop(failure))
                self._processes.by_name["hub"].wait(FAREWELL_SECONDS)
        self._processes.close()
        super().close()
