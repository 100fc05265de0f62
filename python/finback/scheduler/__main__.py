"""`python -m finback.scheduler <ipc folder>`: the scheduler process."""

import gc
import sys

import zmq

from finback.errors import StartupError
from finback.messages.child import start_child
from finback.messages.frontends import Frontends
from finback.messages.requests import Failed
from finback.scheduler.service import Service
from finback.scheduler.workers import WorkerError, Workers

# A full collection would visit the whole prefix cache, and find nothing: what the scheduler drops has no cycles.
GC_THRESHOLDS = 2000, 1, 2**31 - 1


def main() -> None:
    config, folder = start_child("scheduler")
    gc.set_threshold(*GC_THRESHOLDS)
    context = zmq.Context()
    frontend = Frontends(context, folder)
    try:
        Service(config, frontend, Workers(config, context, folder)).run()
    except (StartupError, WorkerError) as error:
        frontend.send(Failed(str(error)))
        sys.exit(1)
    finally:
        context.destroy()


if __name__ == "__main__":
    main()
