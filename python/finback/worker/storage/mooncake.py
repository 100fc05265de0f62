"""Mooncake's store: a master that knows where each entry is, and memory that its clients lend.

`python -m finback.worker.storage.mooncake` exits with 0 if a client can join with the settings on its input.
"""

import logging
import os
import socket
import subprocess
import sys
import threading
import time

import msgspec
from msgspec.structs import replace

os.environ.setdefault("MC_LOG_LEVEL", "WARNING")

from mooncake.store import MooncakeDistributedStore

from finback.config.storage import StorageConfig

logger = logging.getLogger(__name__)

BUFFER_BYTES = 256 * 2**20  # that entries pass through, for all the calls under way
JOIN_SECONDS = 15.0
RETRY_SECONDS = 2.0


class MooncakeStore:
    """If the store is down at start-up, it is joined later. From then on the client itself finds it again."""

    def __init__(self, config: StorageConfig, num_ranks: int) -> None:
        self._config = replace(config, global_segment_size=config.global_segment_size // num_ranks)
        self._joined: MooncakeDistributedStore | None = None
        try:
            self._join()
        except OSError as error:
            logger.warning("Serving without the store at %s until it answers: %s", config.master_server_address, error)
            threading.Thread(target=self._keep_trying, name="mooncake", daemon=True).start()

    def has(self, keys: list[str]) -> list[bool]:
        answers = self._client.batch_is_exist(keys)
        _check(min(answers, default=0))
        return [answer == 1 for answer in answers]

    def get(self, keys: list[str]) -> list[bytes]:
        return [entry or b"" for entry in self._client.get_batch(keys)] or [b""] * len(keys)

    def put(self, keys: list[str], entries: list[bytes]) -> None:
        _check(self._client.put_batch(keys, entries))

    def remove(self, key: str) -> None:
        self._client.remove(key, force=True)  # the read that found it damaged has leased it

    @property
    def _client(self) -> MooncakeDistributedStore:
        if self._joined is None:
            raise OSError(f"{self._config.master_server_address} has not answered yet")
        return self._joined

    def _join(self) -> None:
        """Mooncake holds the GIL while it waits for a master, which would stop the steps. So a child tries first."""
        config = replace(self._config, local_hostname=self._config.local_hostname or _own_address(self._config))
        settings = msgspec.json.encode(replace(config, global_segment_size=0))
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        try:
            command = [sys.executable, "-P", "-m", __name__]
            subprocess.run(
                command, input=settings, env=environment, capture_output=True, timeout=JOIN_SECONDS, check=True
            )
        except subprocess.SubprocessError:
            raise OSError(f"a client could not join it by {config.protocol} within {JOIN_SECONDS:g} s") from None
        self._joined = open_client(config)
        logger.info("Joined the store at %s, as %s", config.master_server_address, config.local_hostname)

    def _keep_trying(self) -> None:
        while self._joined is None:
            time.sleep(RETRY_SECONDS)
            try:
                self._join()
            except OSError as error:
                logger.debug("The store still does not answer: %s", error)


def open_client(config: StorageConfig) -> MooncakeDistributedStore:
    client = MooncakeDistributedStore()
    status = client.setup(
        local_hostname=config.local_hostname,
        metadata_server=config.metadata_server,
        global_segment_size=config.global_segment_size,
        local_buffer_size=BUFFER_BYTES,
        protocol=config.protocol,
        rdma_devices=config.device_name,
        master_server_addr=config.master_server_address,
        tenant_id=config.tenant_id,
    )
    _check(status)
    return client


def _own_address(config: StorageConfig) -> str:
    """The one from which this node reaches the master, and at which other clients can therefore reach it."""
    host, _, port = config.master_server_address.rpartition(":")
    if "/" in host:  # several masters, which are found through etcd
        return socket.gethostname()
    with socket.create_connection((host.strip("[]"), int(port)), RETRY_SECONDS) as connection:
        return connection.getsockname()[0]


def _check(status: int) -> None:
    if status < 0:
        raise OSError(f"Mooncake's error {status}")


if __name__ == "__main__":
    open_client(msgspec.json.decode(sys.stdin.buffer.read(), type=StorageConfig)).close()
