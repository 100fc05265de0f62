"""`python -m finback.worker <folder of the sockets> <rank>`"""

import gc

import zmq

from finback.errors import StartupError
from finback.messages.child import start_worker
from finback.messages.links import Link, worker_address
from finback.messages.plans import ToWorker


def main() -> None:
    config, folder, rank = start_worker()
    # torch takes seconds to import, and by now this process ends with its parent.
    from finback.worker.service import SharedLink, describe_crash, serve
    from finback.worker.worker import start_rank

    link = SharedLink(Link(zmq.Context(), worker_address(folder, rank), ToWorker, bind=False))
    try:
        worker = start_rank(config, folder, rank)
        gc.freeze()  # a full collection over the model and its graphs would stall a step
        serve(worker, link)
    except StartupError as error:
        link.fail(str(error))
    except Exception as error:
        link.fail(describe_crash(error))


if __name__ == "__main__":
    main()
