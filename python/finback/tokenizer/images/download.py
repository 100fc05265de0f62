"""Downloads an image, from the hosts that the flags allow, within their limits of size and time."""

import asyncio
import ipaddress
import socket
from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial
from typing import Any

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from yarl import URL

from finback import __version__
from finback.config import Config
from finback.tokenizer.images.canvas import ImageError

MAX_REDIRECTS = 5
REDIRECTS = (301, 302, 303, 307, 308)
HEADERS = {"User-Agent": f"finback/{__version__}", "Accept-Encoding": "identity"}
NUMERIC = socket.AI_NUMERICHOST | socket.AI_NUMERICSERV
NAT64 = ipaddress.ip_network("64:ff9b::/96")
AZURE_HOST_AGENT = ipaddress.ip_address("168.63.129.16")  # internal, though it lies in a public range


class _PrivateAddressError(OSError):
    """An `OSError`, so that the host's other addresses are still tried."""


def is_public(text: str) -> bool:
    """False also for what is not spelled as an address in the usual way."""
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return False
    if isinstance(address, ipaddress.IPv6Address):
        translated = ipaddress.IPv4Address(address.packed[-4:]) if address in NAT64 else None
        if inner := address.ipv4_mapped or address.sixtofour or translated:
            return is_public(str(inner))
        if address.is_site_local:
            return False
    return address.is_global and not (address.is_multicast or address.is_reserved or address == AZURE_HOST_AGENT)


def _public_socket(address_info: tuple[Any, ...]) -> socket.socket:
    """Sees the very address that is about to be connected to, so no second answer from DNS can change it."""
    family, kind, protocol, _, address = address_info
    if not is_public(address[0]):
        raise _PrivateAddressError("its host has no public address")
    return socket.socket(family, kind, protocol)


class _Resolver(AbstractResolver):
    """Looks names up on threads that do nothing else, so that a silent name server holds up only downloads."""

    def __init__(self, threads: Executor) -> None:
        self._threads = threads

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        look_up = partial(socket.getaddrinfo, host, port, family, socket.SOCK_STREAM)
        found = await asyncio.get_running_loop().run_in_executor(self._threads, look_up)
        return [
            ResolveResult(hostname=host, host=str(address[0]), port=port, family=own, proto=protocol, flags=NUMERIC)
            for own, _, protocol, _, address in found
        ]

    async def close(self) -> None:
        pass


async def download(url: str, config: Config, charge: Callable[[int], None], look_ups: Executor) -> bytes:
    """`charge` is told of the bytes as they arrive, and may raise."""
    takes_private = config.allow_private_media_hosts or config.allowed_media_domains
    connector = aiohttp.TCPConnector(
        resolver=_Resolver(look_ups), socket_factory=None if takes_private else _public_socket
    )
    session = aiohttp.ClientSession(
        connector=connector, headers=HEADERS, auto_decompress=False, timeout=aiohttp.ClientTimeout()
    )
    try:
        async with session, asyncio.timeout(config.media_url_timeout):
            return await _follow(session, URL(url), config, charge)
    except TimeoutError:
        raise ImageError(f"did not arrive within {config.media_url_timeout:g} s; see --media-url-timeout") from None
    except aiohttp.ClientConnectorError as error:
        if isinstance(error.os_error, _PrivateAddressError):
            raise ImageError("is on a host with no public address; see --allowed-media-domains") from None
        raise ImageError(f"cannot be downloaded: there is no connection to {error.host}") from None
    except (aiohttp.InvalidURL, UnicodeError):
        raise ImageError("has a URL that is not valid") from None
    except aiohttp.ClientError as error:  # whose text may quote what the host sent
        raise ImageError(f"cannot be downloaded: {type(error).__name__}") from None
    except ValueError as error:
        if type(error) is not ValueError:  # a refusal from `charge`
            raise
        raise ImageError(f"has a URL that is not valid: {error}") from None


async def _follow(session: aiohttp.ClientSession, url: URL, config: Config, charge: Callable[[int], None]) -> bytes:
    for _ in range(MAX_REDIRECTS + 1):
        _check_url(url, config)
        async with session.get(url, allow_redirects=False) as reply:
            if reply.status in REDIRECTS and "Location" in reply.headers:
                url = url.join(URL(reply.headers["Location"]))
            elif reply.status == 200:
                return await _read(reply, config, charge)
            else:
                raise ImageError(f"cannot be downloaded: its host answered with status {reply.status}")
    raise ImageError(f"is behind more than {MAX_REDIRECTS} redirects")


def _check_url(url: URL, config: Config) -> None:
    if url.scheme not in ("http", "https") or not url.host:
        raise ImageError("leads to something that is not an http or https URL")
    allowed = {_plain_host(host) for host in config.allowed_media_domains or ()}
    if allowed and allowed.isdisjoint(_plain_host(host or "") for host in (url.host, url.raw_host)):
        raise ImageError(f"is on {url.host}, which is not among --allowed-media-domains")


def _plain_host(host: str) -> str:
    return host.lower().strip("[]").removesuffix(".")


async def _read(reply: aiohttp.ClientResponse, config: Config, charge: Callable[[int], None]) -> bytes:
    limit, data = config.media_url_max_file_size_mb, bytearray()
    async for piece in reply.content.iter_any():
        if limit and max(len(data) + len(piece), reply.content_length or 0) > limit * 2**20:
            raise ImageError(f"is larger than {limit:g} MB; see --media-url-max-file-size-mb")
        charge(len(piece))
        data += piece
    return bytes(data)
