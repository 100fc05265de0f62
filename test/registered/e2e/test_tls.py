"""HTTPS, with certificates from an authority that the test makes."""

import asyncio
import os
import signal
import socket
import ssl
import subprocess
import sys
import threading
from types import SimpleNamespace

import httpx
import psutil
import pytest
import trustme
from cryptography.hazmat.primitives import serialization

from finback.bench.remote import ServerError, connect
from finback.config import resolve_config
from finback.errors import StartupError
from finback.nodes.health import serve_health
from finback.tokenizer.limits import LANE_BYTES
from support import parrot
from support.fleet import LOOPBACK, free_port
from support.register import register_cpu_ci, run_tests
from support.routes import PROMPTS, request_to
from support.server import TINY_V41, Server, launch

register_cpu_ci(est_time=6)

PASSWORD = "hush-hush"


def issue(folder):
    """Writes `ca`, `cert` and an encrypted `key`, and returns a context that trusts only that authority."""
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    leaf = authority.issue_cert(LOOPBACK)
    key = serialization.load_pem_private_key(leaf.private_key_pem.bytes(), None)
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    (folder / "key").write_bytes(key.private_bytes(*form, serialization.BestAvailableEncryption(PASSWORD.encode())))
    leaf.cert_chain_pems[0].write_to_path(folder / "cert")
    authority.cert_pem.write_to_path(folder / "ca")
    authority.configure_trust(context)
    return context


def config_of(folder, **changes):
    flags = {"ssl_certfile": str(folder / "cert"), "ssl_keyfile": str(folder / "key"), "ssl_keyfile_password": PASSWORD}
    return resolve_config(model_path=TINY_V41, device="cpu", **flags | changes)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    trust = issue(folder)
    files = "--ssl-certfile", folder / "cert", "--ssl-keyfile", folder / "key", "--ssl-ca-certs", folder / "ca"
    flags = *files, "--ssl-keyfile-password", PASSWORD, "--enable-ssl-refresh", "--tokenizer-worker-num", 2
    with launch(TINY_V41, *flags, command=parrot.COMMAND, env=parrot.ENV) as started:
        url = started.await_log(r"Serving .* at (https://\S+)\n[\s\S]*ready to roll")[1]
        with httpx.Client(base_url=url, verify=trust, timeout=60, trust_env=False) as http:
            server = Server(started.process, started.log_path, url, http)
            yield SimpleNamespace(server=server, folder=folder, trust=trust)
            assert http.get("/ready").status_code == 200  # which leaves an idle connection
            server.process.send_signal(signal.SIGTERM)
            assert server.process.wait(15) == 0
        assert "Traceback" not in server.log() and PASSWORD not in server.log()


def reach_every_process(site):
    parent = psutil.Process(site.server.process.pid)
    reached = set()
    for _ in range(40):
        with httpx.Client(verify=site.trust, trust_env=False) as http:
            reply = http.get(f"{site.server.url}/ready")
            assert reply.status_code == 200
            own = reply.extensions["network_stream"].get_extra_info("client_addr")
            for process in (parent, *parent.children()):
                reached |= {process.pid for each in process.net_connections("tcp") if each.raddr == own}
        if len(reached) == 2:
            return
    pytest.fail("only one tokenizer process answered")


def test_replies_streams_and_large_requests(site):
    for path in PROMPTS:
        site.server.post(path, **request_to(path, 3))
    events = list(site.server.stream(**request_to("/generate", 50)))
    assert events[-1]["output_ids"] == [50] * 50
    assert site.server.generate(**request_to("/generate", 2), user="x" * 2 * LANE_BYTES[0])["output_ids"] == [50, 50]
    assert PASSWORD not in site.server.http.get("/server_info").text


def test_a_client_that_speaks_no_tls_harms_nobody(site):
    with pytest.raises(httpx.TransportError):
        httpx.get(site.server.url.replace("https", "http") + "/ready", trust_env=False)
    reach_every_process(site)


def test_finbacks_own_client_checks_the_certificate(site):
    async def ask():
        async with connect(site.server.url) as remote:
            await remote.model_name()

    with pytest.raises(ServerError, match="certificate verify failed"):
        asyncio.run(ask())
    load = "--workloads", "burst-2", "--input-len", "4", "--output-len", "4", "--vocab-size", "100"
    program = "import sys; from finback.entrypoints.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", program, "bench", "traffic", "--base-url", site.server.url, *load]
    subprocess.run(command, env=os.environ | {"SSL_CERT_FILE": str(site.folder / "ca")}, check=True)


def test_a_new_certificate_is_served_and_a_torn_one_is_not(site):
    (site.folder / "cert").write_bytes((site.folder / "cert").read_bytes()[:200])
    reach_every_process(site)
    assert "The old certificate stays in use" in site.server.log()
    site.trust = issue(site.folder)
    reach_every_process(site)


def test_another_nodes_health_check(tmp_path):
    trust, port, ready = issue(tmp_path), free_port(), threading.Event()
    ready.set()
    with (
        serve_health(config_of(tmp_path, port=port), ready),
        socket.create_connection((LOOPBACK, port)),
    ):  # a silent one
        assert httpx.get(f"https://{LOOPBACK}:{port}/health", verify=trust, trust_env=False).status_code == 200


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"ssl_certfile": None}, "--ssl-keyfile needs --ssl-certfile"),
        ({"ssl_certfile": ""}, "cannot read --ssl-certfile"),
        ({"ssl_keyfile": "absent"}, "cannot read --ssl-keyfile absent"),
        ({"ssl_certfile": "key"}, "--ssl-certfile key has no certificate"),
        ({"ssl_keyfile": "cert"}, "--ssl-keyfile cert has no private key"),
        ({"ssl_certfile": "ca"}, "needs its own key"),
        ({"ssl_keyfile_password": None}, "--ssl-keyfile-password if that is encrypted"),
        ({"ssl_keyfile_password": "hush"}, "--ssl-keyfile-password if that is encrypted"),
    ],
)
def test_a_bad_file_is_named_before_the_model_loads(tmp_path, monkeypatch, changes, words):
    issue(tmp_path)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(StartupError, match=words) as refusal:
        config_of(tmp_path, **changes)
    assert "hush" not in str(refusal.value)


def test_one_file_for_both_as_windows_saves_it(tmp_path):
    issue(tmp_path)
    text = (tmp_path / "cert").read_text() + (tmp_path / "key").read_text()
    (tmp_path / "cert").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert config_of(tmp_path, ssl_keyfile=None).tls


if __name__ == "__main__":
    run_tests(__file__)
