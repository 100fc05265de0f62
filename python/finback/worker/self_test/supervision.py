"""Runs the self-test in a child process, and again without the kernels that fail."""

import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import msgspec

from finback.config import Config
from finback.messages.processes import Processes
from finback.worker.providers import replaceable_providers
from finback.worker.self_test.journal import Journal
from finback.worker.self_test.verdicts import Check, Run, Verdict
from finback_kernels.libraries.entries import ENTRIES

MODULE, OPTIONS_FILE, JOURNAL = "finback.worker.self_test", "options.json", "sample"
STALL_SECONDS = 120.0  # in one call, which may have to compile. No kernel takes a tenth of this to compile
POLL_SECONDS = 0.05


class Options(msgspec.Struct, frozen=True):
    rank: int = 0
    thorough: bool = False  # it times the heavy ops, and checks all that it can after a failure
    checkpoint: str = ""  # the folder of the weights that the launch will load
    withdrawn: tuple[str, ...] = ()  # kernels and libraries
    bypassed: tuple[str, ...] = ()  # ops whose twins run instead


def run_child(config: Config, options: Options) -> Run:
    """`config` is the sample's."""
    with closing(Processes(config)) as processes, closing(Journal(processes.folder, JOURNAL)) as journal:
        Path(processes.folder, OPTIONS_FILE).write_bytes(msgspec.json.encode(options))
        processes.spawn("self-test's process", MODULE)
        began = time.monotonic()
        while not (fault := processes.faults()) and not (note := journal.last_note()).has_ended:
            limit = STALL_SECONDS if note.call else max(config.watchdog_timeout, STALL_SECONDS)
            if time.monotonic() - max(began, note.time) > limit:
                fault = f"it did not finish within {limit:g} s"
                break
            time.sleep(POLL_SECONDS)
        return journal.read(fault)


def find_verdict(run: Callable[[Options], Run], options: Options, top_k_library: str | None) -> Verdict:
    began, runs = time.perf_counter(), []
    withdrawn: dict[str, Check] = {}
    unserved: dict[str, Check] = {}
    while True:
        runs.append(run(options))
        for failure in runs[-1].failures:
            providers = [name for name in failure.kernels if name in replaceable_providers()]
            providers = [name for name in providers if name in ENTRIES] or providers  # ours get a run without it
            if failure.op == "select_entries" and top_k_library and top_k_library not in options.withdrawn:
                providers = [top_k_library]
            if providers := [name for name in providers if name not in options.withdrawn]:
                withdrawn |= {name: failure for name in providers if name not in withdrawn}
            else:
                unserved.setdefault(failure.op, failure)
        has_successors = len(withdrawn) > len(options.withdrawn)
        has_hidden_checks = len(unserved) > len(options.bypassed) and not runs[-1].is_complete
        if not (has_successors or has_hidden_checks) or (unserved and not options.thorough):
            break
        options = msgspec.structs.replace(options, withdrawn=tuple(withdrawn), bypassed=tuple(unserved))
    seconds = time.perf_counter() - began
    return Verdict(runs=runs, withdrawn=withdrawn, unserved=unserved, seconds=seconds, time=time.time())
