"""Starts this node's ranks, and collects what they found, however they ended."""

import time
from contextlib import ExitStack, closing
from pathlib import Path

import msgspec

from finback.config import Config
from finback.config.layout import node_ranks
from finback.doctor.findings import REQUEST_FILE, Findings, Request
from finback.messages.processes import Processes
from finback.worker.self_test.journal import Journal, Note
from finback.worker.self_test.supervision import POLL_SECONDS

MODULE = "finback.doctor"
GRACE_SECONDS = 3.0  # for the other ranks, once one has stopped early


def examine_node(config: Config, request: Request) -> dict[int, Findings]:
    with ExitStack() as stack:
        processes = stack.enter_context(closing(Processes(config)))
        folder, ranks = processes.folder, node_ranks(config, config.node_rank)
        journals = {rank: stack.enter_context(closing(Journal(folder, str(rank)))) for rank in ranks}
        Path(folder, REQUEST_FILE).write_bytes(msgspec.json.encode(request))
        processes.spawn("worker", MODULE)
        names = dict(zip(ranks, processes.by_name, strict=True))

        faults: dict[int, str] = {}
        deadline = None
        while True:
            notes = {rank: journal.last_note() for rank, journal in journals.items()}
            for rank, note in notes.items():
                if not note.has_ended and (fault := processes.fault(names[rank]) or _stall(note, config)):
                    faults.setdefault(rank, f"the {names[rank]} {fault}")
            running = [rank for rank, note in notes.items() if not note.has_ended and rank not in faults]
            if not running:
                break
            # The others would wait for it for good, but each can finish its own self-test.
            has_lost_one = faults or any(note.has_ended and not note.is_complete for note in notes.values())
            if has_lost_one and not any(Findings.load(folder, rank).is_self_testing for rank in running):
                deadline = deadline or time.monotonic() + GRACE_SECONDS
                if time.monotonic() > deadline:
                    break
            time.sleep(POLL_SECONDS)

        found = {rank: Findings.load(folder, rank) for rank in ranks}
        for rank, journal in journals.items():
            found[rank].run = journal.read(faults.get(rank, "another rank has stopped"), blames_call=rank in faults)
        return found


def _stall(note: Note, config: Config) -> str | None:
    """Outside a kernel's call there is no limit, since weights may take any time to load."""
    is_late = note.call is not None and time.monotonic() - note.time > config.watchdog_timeout
    return f"spent longer than --watchdog-timeout ({config.watchdog_timeout:g} s) in one call" if is_late else None
