"""The nodes of one server, on loopback."""

from contextlib import ExitStack, contextmanager

from finback.config.secret import SECRET_VARIABLE
from support import counter, parrot
from support.fleet import free_port
from support.server import TINY_V41, launch

SECRET = "a secret for these tests alone"


class Cluster(ExitStack):
    def __init__(self):
        super().__init__()
        self.port = free_port()

    def node(self, node_rank, *flags, secret=SECRET, command=counter.COMMAND):
        nodes = "--nnodes", 2, "--node-rank", node_rank, "--dist-init-addr", f"127.0.0.1:{self.port}"
        env = {**parrot.ENV, SECRET_VARIABLE: secret}
        return self.enter_context(launch(TINY_V41, "--device", "cpu", *nodes, *flags, command=command, env=env))


@contextmanager
def two_nodes(*flags, command=counter.COMMAND):
    with Cluster() as cluster:
        far = cluster.node(1, *flags, command=command)
        with cluster.node(0, *flags, command=command).when_ready() as server:
            yield cluster, server, far
