"""Runs the support programs that need Triton's compiler, which the tests' own process may have swapped out."""

import json
import os
import subprocess
import sys
from pathlib import Path


def report_of(program, *arguments):
    """The JSON that `python -m support.PROGRAM` prints."""
    command = [sys.executable, "-m", f"support.{program}", *arguments]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    finished = subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr[-4000:]
    return json.loads(finished.stdout)
