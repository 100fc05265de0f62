"""`python -m finback.worker <folder of the sockets> <rank>`"""

import gc
from contextlib import nullcontext
from pathlib import Path

import zmq

from finback.errors import StartupError
from finback.messages.child import start_worker
from finback.messages.links import Link, worker_address
from finback.messages.plans import ToWorker


def main() -> None:
    config, folder, rank = start_worker()
    gc.disable()  # collections find next to nothing among modules, and take a fifth of the time to import them
    # torch takes seconds to import, and by now this process ends with its parent.
    from finback.worker.service import SharedLink, describe_crash, serve
    from finback.worker.weights_digest import WeightsDigest
    from finback.worker.worker import start_rank

    gc.freeze()
    gc.enable()
    link = SharedLink(Link(zmq.Context(), worker_address(folder, rank), ToWorker, bind=False))
    try:
        digest = WeightsDigest(config) if config.shares_pages and rank == 0 else None
        with digest.loading(Path(config.model.folder)) if digest and config.load_format != "dummy" else nullcontext():
            worker = start_rank(config, folder, rank)
        gc.freeze()  # a full collection over the model and its graphs would stall a step
        serve(worker, digest, link)
    except StartupError as error:
        link.fail(str(error))
    except Exception as error:
        link.fail(describe_crash(error))


if __name__ == "__main__":
    main()
