"""The form of log lines, in a fresh process since logging's state is global."""

import re
import subprocess
import sys

from support.register import register_cpu_ci, run_tests

register_cpu_ci(est_time=1)

PRELUDE = "import logging, warnings\nfrom finback.messages.log import *\nlog = logging.getLogger('finback.part')\n"


def logged(script):
    done = subprocess.run([sys.executable, "-c", PRELUDE + script], capture_output=True, text=True, check=True)
    return re.sub(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d", "TIME", done.stderr).strip().splitlines()


def test_warnings_and_errors_are_marked():
    lines = logged(
        "log_unless_configured('finback'); set_up_logging('worker 1', 'info')\n"
        "log.debug('a'); log.info('b %d', 1); log.warning('c'); log.error('d', exc_info=KeyError(7))\n"
        "log.critical('e'); logging.getLogger('library').warning('f'); warnings.warn('g')"
    )
    assert lines[:7] == [
        "[TIME worker 1] b 1",
        "[TIME worker 1] WARNING c",
        "[TIME worker 1] ERROR d",
        "KeyError: 7",
        "[TIME worker 1] ERROR e",
        "[TIME worker 1] WARNING f",
        "[TIME worker 1] WARNING <string>:6: UserWarning: g",
    ]


def test_a_program_with_an_engine_keeps_its_own_log():
    lines = logged(
        "log_unless_configured('engine'); log_unless_configured('engine'); log.warning('a')\n"
        "logging.basicConfig(format='own %(message)s'); log.warning('b')"
    )
    assert lines == ["[TIME engine] WARNING a", "own b"]


if __name__ == "__main__":
    run_tests(__file__)
