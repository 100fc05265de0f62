"""`python -m finback.doctor <folder> <rank>`: one rank of `finback doctor`."""

import threading

from finback.messages.child import start_worker


def main() -> None:
    config, folder, rank = start_worker()
    from finback.doctor.rank import examine_rank  # imports torch

    examine_rank(config, folder, rank)
    threading.Event().wait()  # its peers may still use its memory, and the parent takes an exit for a crash


if __name__ == "__main__":
    main()
