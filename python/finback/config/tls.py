"""The `--ssl-*` flags, and the context that they describe."""

import logging
import os
import ssl
from pathlib import Path

from msgspec import Struct

from finback.config.flags import ServerArgs
from finback.config.names import spelling
from finback.errors import StartupError

logger = logging.getLogger(__name__)

NEED_CERTIFICATE = ("ssl_keyfile", "ssl_keyfile_password", "ssl_ca_certs", "enable_ssl_refresh")


class TlsConfig(Struct, frozen=True, kw_only=True):
    certfile: str
    keyfile: str | None  # None if the certificate's file has the key too
    password: str
    ca_certs: str | None
    refreshes: bool

    def __repr__(self) -> str:
        return f"TlsConfig({self.certfile!r})"  # without the password

    @property
    def files(self) -> dict[str, str]:
        """By flag."""
        given = {"--ssl-certfile": self.certfile, "--ssl-keyfile": self.keyfile, "--ssl-ca-certs": self.ca_certs}
        return {flag: path for flag, path in given.items() if path is not None}


def resolve_tls(flags: ServerArgs) -> TlsConfig | None:
    if flags.ssl_certfile is None:
        if given := [name for name in NEED_CERTIFICATE if getattr(flags, name) not in (None, False)]:
            raise StartupError(f"{spelling(given[0])} needs --ssl-certfile")
        return None
    return TlsConfig(
        certfile=flags.ssl_certfile,
        keyfile=flags.ssl_keyfile,
        password=flags.ssl_keyfile_password or "",
        ca_certs=flags.ssl_ca_certs,
        refreshes=flags.enable_ssl_refresh,
    )


def check_tls(tls: TlsConfig | None) -> None:
    if tls is None:
        return
    _load(tls)
    if tls.ca_certs:
        logger.warning("--ssl-ca-certs only completes the server's chain: clients are not asked for a certificate")


def server_context(tls: TlsConfig) -> ssl.SSLContext:
    stamps = _stamps(tls)
    first = newest = _load(tls)

    def refresh(connection: ssl.SSLObject | ssl.SSLSocket, name: str | None, context: ssl.SSLContext) -> None:
        """Runs in each handshake, whether or not the client names a host."""
        nonlocal stamps, newest
        if stamps != (now := _stamps(tls)):
            stamps = now
            try:
                newest = _load(tls)
                logger.info("Loaded the new certificate in %s", tls.certfile)
            except StartupError as error:
                logger.warning("The old certificate stays in use: %s", error)
        connection.context = newest

    if tls.refreshes:
        first.sni_callback = refresh  # type: ignore[assignment]
    return first


def _stamps(tls: TlsConfig) -> list[tuple[int, int, int]]:
    """They change when a file is written, or a link is turned to another, as Kubernetes does."""
    try:
        return [(each.st_ino, each.st_mtime_ns, each.st_size) for each in map(os.stat, tls.files.values())]
    except OSError:
        return []


def _load(tls: TlsConfig) -> ssl.SSLContext:
    for flag, path in tls.files.items():
        try:
            text = Path(path).read_bytes()
        except OSError as error:
            raise StartupError(f"cannot read {flag} {path} ({error.strerror})") from None
        if (b"PRIVATE KEY-----" if flag == "--ssl-keyfile" else b"CERTIFICATE-----") not in text:
            kind = "private key" if flag == "--ssl-keyfile" else "certificate"
            raise StartupError(f"{flag} {path} has no {kind} in PEM format, as ASCII text")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(tls.certfile, tls.keyfile, tls.password)  # with no password, OpenSSL would prompt
        if tls.ca_certs:
            context.load_verify_locations(tls.ca_certs)
    except OSError as error:
        raise StartupError(
            f"cannot use --ssl-certfile {tls.certfile} ({error.strerror}); it needs its own key as --ssl-keyfile, "
            "and --ssl-keyfile-password if that is encrypted"
        ) from None
    return context
