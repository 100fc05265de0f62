"""The `finback` command. Slow imports wait until the flags have been read."""

import importlib
import logging
import resource
import signal
import sys

from finback import __version__
from finback.config.flags import ServerArgs
from finback.config.parsing import parse_flags
from finback.config.resolution import resolve_flags
from finback.config.secret import read_secret
from finback.entrypoints.command_line import read_command_line
from finback.entrypoints.listener import open_port
from finback.errors import StartupError
from finback.messages.log import log_unless_configured, set_up_logging

USAGE = """usage: finback <command> [options]

  serve      run the HTTP server
  batch      answer a file of requests, in OpenAI's batch format
  plan       check that a launch fits its GPUs, without them
  doctor     check this machine's kernels and links, and print a report
  bench      measure a preset (bench model, traffic, speculation or sampling) or a running server (bench serve)
  eval       score a running server on GSM8K or MMLU
  --version  print the version

Each command has its own --help."""


def main() -> int:
    log_unless_configured("finback")
    match sys.argv[1:]:
        case ["serve", *argv]:
            return serve(argv)
        case ["batch", *argv]:
            return _run_tool("finback.batch.command", argv)
        case ["plan", *argv]:
            return _run_tool("finback.planning.command", argv)
        case ["doctor", *argv]:
            return _run_tool("finback.doctor.command", argv)
        case ["bench", "serve", *argv]:
            return _run_tool("finback.bench.serving", argv)
        case ["bench", "traffic", *argv]:
            return _run_tool("finback.bench.load_command", argv)
        case ["bench", "speculation" | "sampling" as name, *argv]:
            return _run_tool(f"finback.bench.{name}", argv)
        case ["eval", *argv]:
            return _run_tool("finback.bench.accuracy", argv)
        case ["bench", *argv]:
            return _run_tool("finback.bench.command", argv)
        case ["--version" | "version"]:
            print(f"finback {__version__}")
        case ["-h" | "--help"]:
            print(USAGE)
        case _:
            print(USAGE, file=sys.stderr)
            return 2
    return 0


def _run_tool(module: str, argv: list[str]) -> int:
    try:
        return importlib.import_module(module).main(argv)
    except ModuleNotFoundError as error:
        failure = f"this command needs {error.name}; install finback with its `tools` extra"
    except (RuntimeError, OSError) as error:
        failure = str(error)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    print(f"finback: error: {failure}", file=sys.stderr)
    return 1


def serve(argv: list[str]) -> int:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    try:
        given = read_command_line(argv)
        set_up_logging("server", "info")
        flags = parse_flags(given)
        logging.getLogger("finback").setLevel(flags.log_level.upper())
        if flags.nnodes > 1:
            read_secret()  # before any download
        failure = _run(flags)
    except StartupError as error:
        failure = str(error)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    if failure:
        print(f"finback: error: {failure}", file=sys.stderr)
    return 1 if failure else 0


def _run(flags: ServerArgs) -> str | None:
    # Each connection is a file, and the usual soft limit is 1024.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    if flags.node_rank:
        config = resolve_flags(flags)
        from finback.nodes.relay import run_node

        return run_node(config)
    # This comes first, so that a busy port is found before any download or load.
    with open_port(flags.host, flags.port, is_shared=flags.tokenizer_worker_num > 1) as listener:
        config = resolve_flags(flags)
        from finback.entrypoints.server import run_server

        return run_server(config, listener)
