"""The command line of `finback batch`."""

import argparse
import sys
from contextlib import closing
from pathlib import Path

from finback.batch.input_file import check_is_batch
from finback.batch.output_file import OutputFile
from finback.batch.progress import Progress
from finback.batch.runner import Runner
from finback.config import Config, resolve_config
from finback.entrypoints.command_line import read_command_line
from finback.entrypoints.manager_thread import ManagerThread
from finback.errors import StartupError

SOME_FAILED = 3  # 1 and 2 are for errors
OPEN_PER_RUNNING = 2  # so that a request is waiting whenever another ends


def main(argv: list[str]) -> int:
    parser = _parser()
    options, others = parser.parse_known_args(argv)
    if options.concurrency is not None and options.concurrency < 1:
        parser.error("--concurrency must be 1 or more")
    check_is_batch(options.input_file)
    # A server's launch file may bound the queue, which would refuse a batch's own requests.
    config = resolve_config(**{"log_level": "warning", **read_command_line(others), "max_queued_requests": None})
    if config.node_rank:
        raise StartupError("`finback batch` is node 0; start the other nodes with `finback serve --node-rank N`")
    with (
        closing(OutputFile(options.output_file, config.served_model_name)) as output,
        closing(Progress(options.input_file)) as progress,
    ):
        progress.load(output)
        if progress.num_done < progress.num_lines:
            _run(config, progress, output, options.concurrency)
    num_answered = progress.num_done - progress.num_failed
    print(f"{output.path}: {num_answered} answered, {progress.num_failed} failed", file=sys.stderr)
    return SOME_FAILED if progress.num_failed else 0


def _run(config: Config, progress: Progress, output: OutputFile, concurrency: int | None) -> None:
    thread = ManagerThread(config)
    num_running = thread.manager.limits.max_running_requests * config.num_groups
    running = thread.run(Runner(thread.manager, progress, output).run(concurrency or OPEN_PER_RUNNING * num_running))
    try:
        running.result()
    finally:
        running.cancel()  # after Ctrl-C
        thread.stop()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="finback batch",
        description="Answers a file of requests in OpenAI's batch format. After an interruption, the same command "
        "resumes.",
        epilog=f"Any flag of `finback serve` goes to the engine. The exit status is {SOME_FAILED} if a line failed.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("-i", "--input-file", type=Path, required=True, metavar="FILE", help="JSON Lines, with a request in each")
    add("-o", "--output-file", type=Path, required=True, metavar="FILE", help="gets the results that it lacks")
    add("--concurrency", type=int, metavar="N", help="open requests (default: twice as many as can run)")
    return parser
