"""`--api-key`, `--admin-api-key` and the default address."""

import ipaddress
import json
from pathlib import Path

import psutil
import pytest

import finback
from finback.config.keys import command_without_keys, resolve_keys
from finback.config.parsing import parse_flags
from finback.entrypoints.access import check_access
from finback.entrypoints.command_line import read_command_line
from finback.entrypoints.routes import ROUTES
from finback.errors import ServingError, StartupError
from finback.tokenizer import children
from finback.tokenizer.control import COMMANDS
from support import parrot
from support.register import register_cpu_ci, run_tests
from support.routes import request_to
from support.server import TINY_V41, launch_server

register_cpu_ci(est_time=10)

API, ADMIN = "sesame-user", "sesame-admin"
OPEN = {"/health": 200, "/health_generate": 200, "/ready": 200, "/metrics": 404}  # for lack of --enable-metrics
FOR_ADMIN = {"/flush_cache", "/abort_request", "/start_profile", "/stop_profile", *(f"/{name}" for name in COMMANDS)}


def bearer(key):
    return {"authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def server():
    flags = ("--api-key", API, f"--admin={ADMIN}", "--log-level", "debug")
    with launch_server(TINY_V41, *flags, command=parrot.COMMAND, env=parrot.ENV) as server:
        yield server


def test_every_route_but_health_and_metrics_needs_its_key_and_none_shows_it(server):
    wrong = [{}, bearer(API[:-1]), bearer(ADMIN + "x"), {"authorization": API}, {"authorization": b"Bearer \xff"}]
    known = [(method, path) for route in ROUTES for method in route.methods for path in route.paths]
    for method, path in [*known, ("GET", "/no/such/route"), ("DELETE", "/generate")]:
        right, other = (ADMIN, API) if path in FOR_ADMIN else (API, ADMIN)
        for headers in (bearer(other), *wrong):
            reply = server.http.request(method, path, headers=headers)
            assert reply.status_code == OPEN.get(path, 401), (path, headers)
            assert "sesame" not in reply.text
        reply = server.http.request(method, path, headers=bearer(right))
        assert reply.status_code in (200, 400, 404, 405) and "sesame" not in reply.text, path
    assert "sesame" not in server.log() and "Traceback" not in server.log()


def test_messages_also_take_anthropics_header(server):
    pytest.importorskip("deepseek_recipe")

    def post(path, key):
        return server.http.post(path, json=request_to(path, 1), headers={"x-api-key": key})

    assert post("/v1/messages", API).status_code == 200
    assert post("/v1/messages", ADMIN).json()["error"]["type"] == "authentication_error"
    assert post("/generate", API).headers["www-authenticate"] == "Bearer"


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, {"user": {None, API, ADMIN}, "control": {None, API, ADMIN}, "admin": set()}),
        ({"api_key": API}, {"user": {API}, "control": {API}, "admin": set()}),
        ({"admin_api_key": ADMIN}, {"user": {None, API, ADMIN}, "control": {ADMIN}, "admin": {ADMIN}}),
    ],
)
def test_rules_without_both_keys(flags, expected):
    def admits(access, key):
        try:
            check_access(resolve_keys(parse_flags(flags)), access, bearer(key) if key else {}, takes_x_api_key=True)
        except ServingError as error:
            assert error.status_code == (401 if expected[access] else 403)
            return False
        return True

    assert {access: {key for key in (None, API, ADMIN) if admits(access, key)} for access in expected} == expected


def test_profile_routes(server):
    assert server.http.post("/start_profile", headers=bearer(ADMIN)).text == "Start profiling.\n"
    assert server.http.get("/stop_profile", headers=bearer(ADMIN)).text == "Stop profiling.\ntrace.json\n"


@pytest.mark.slow
def test_profile_routes_write_a_trace(tmp_path):
    with launch_server(TINY_V41, "--admin-api-key", ADMIN) as server:
        server.http.headers.update(bearer(ADMIN))
        for folder in ("a\0", "/dev/null/a"):
            assert server.http.post("/start_profile", json={"output_dir": folder}).status_code == 400
        assert server.http.post("/start_profile", json={"output_dir": str(tmp_path)}).status_code == 200
        server.generate(**request_to("/generate", 2))
        (trace,) = map(Path, server.http.post("/stop_profile").text.splitlines()[1:])
        assert trace.parent == tmp_path and trace.stat().st_size > 10_000
        assert server.http.post("/stop_profile").status_code == 400


def test_children_never_get_the_keys(server):
    (child,) = psutil.Process(server.process.pid).children()
    assert "sesame" not in str((child.cmdline(), child.environ()))
    assert b"sesame" not in Path(child.cmdline()[-1], "config.msgpack").read_bytes()
    command = server.http.get("/server_info", headers=bearer(API)).json()["launch_command"]
    assert "--api-key HIDDEN --admin=HIDDEN --log-level debug" in command


def test_engine_does_not_report_the_keys(monkeypatch, capfd):
    monkeypatch.setattr(children, "MODULES", parrot.MODULES)
    with finback.Engine(model_path=TINY_V41, api_key=API, admin_api_key=ADMIN, log_level="debug") as engine:
        assert "sesame" not in json.dumps(engine.get_server_info()) + str(capfd.readouterr())


@pytest.mark.parametrize(
    "words", [["--ap", API], [f"--api-key={API}"], ["--api-key", API, "--admin-api", "a=" + ADMIN]]
)
def test_every_spelling_is_hidden(words):
    assert resolve_keys(parse_flags(read_command_line(words))).api.matches(API)
    shown = command_without_keys(["--allow-auto-truncate", *words, "--port", "1"])
    assert "sesame" not in shown and shown.startswith("--allow-auto-truncate --ap") and shown.endswith("--port 1")


@pytest.mark.parametrize("key", ["", f" {API}", f"{API}\n", f"{API}é", [API], {API: 1}, 123456789])
def test_unusable_keys_are_refused_without_being_shown(key):
    with pytest.raises(StartupError, match="--api-key") as refusal:
        resolve_keys(parse_flags({"api_key": key}))
    assert "sesame" not in str(refusal.value) and "123456789" not in str(refusal.value)


def test_default_address_is_loopback(server):
    listening = [c for c in psutil.Process(server.process.pid).net_connections() if c.status == psutil.CONN_LISTEN]
    assert listening and all(ipaddress.ip_address(connection.laddr.ip).is_loopback for connection in listening)


if __name__ == "__main__":
    run_tests(__file__)
