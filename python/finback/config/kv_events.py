"""Where each attention group publishes its KV cache events."""

import logging
import re
from typing import Any

from msgspec.structs import replace

from finback.config.flags import KvEventsFlags, ServerArgs
from finback.errors import StartupError

logger = logging.getLogger(__name__)

DEFAULT_PORT = 5557
TCP = re.compile(r"tcp://(\[[0-9a-fA-F:.]+\]|[^:/\s]+):(\d{1,5})")
WILDCARDS = ("*", "0.0.0.0", "[::]")


def resolve_kv_events(flags: ServerArgs, num_groups: int) -> KvEventsFlags | None:
    """With `endpoint` and `bind` filled in. Events hold prompts, so by default they go no further than the API."""
    events = flags.kv_events_config
    if events is None:
        return None
    if events.publisher == "null":
        logger.warning("""--kv-events-config publishes nothing without "publisher": "zmq\"""")
        return None
    host = flags.host.strip("[]").replace("localhost", "127.0.0.1")
    endpoint = events.endpoint or (f"tcp://[{host}]:{DEFAULT_PORT}" if ":" in host else f"tcp://{host}:{DEFAULT_PORT}")
    for address in filter(None, (endpoint, events.replay_endpoint)):
        match = TCP.fullmatch(address)
        if not (0 < int(match[2]) <= 2**16 - num_groups if match else address.startswith("ipc://")):
            raise StartupError(f"--kv-events-config cannot use {address}; give tcp://HOST:PORT or ipc://PATH")
    match = TCP.fullmatch(endpoint)
    binds = events.endpoint is None or match is None or match[1] in WILDCARDS
    return replace(events, endpoint=endpoint, bind=binds if events.bind is None else events.bind)


def endpoint_of_group(endpoint: str, dp_rank: int) -> str:
    if match := TCP.fullmatch(endpoint):
        return f"tcp://{match[1]}:{int(match[2]) + dp_rank}"
    return f"{endpoint}_dp{dp_rank}" if dp_rank else endpoint


def describe_kv_events(events: KvEventsFlags | None, page_size: int, num_groups: int) -> dict[str, Any] | None:
    """For `/server_info`, where routers look for the sockets."""
    if events is None or not (match := TCP.fullmatch(events.endpoint or "")):
        return None
    replay = TCP.fullmatch(events.replay_endpoint or "")
    return {
        "publisher": events.publisher,
        "endpoint_host": match[1],
        "endpoint_port_base": int(match[2]),
        "topic": events.topic,
        "block_size": page_size,
        "dp_size": num_groups,
        **({"replay_endpoint_port_base": int(replay[2])} if replay else {}),
    }
