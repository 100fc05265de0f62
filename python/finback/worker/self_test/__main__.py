"""`python -m finback.worker.self_test <folder>`: runs the sample model in a process that a trap or a hang may cost."""

import os

from finback.messages.child import start_child


def main() -> None:
    config, folder = start_child("self-test")
    from finback.worker.self_test.examination import examine_sample  # imports torch

    examine_sample(config, folder)
    os._exit(0)  # a device that has trapped may not let go otherwise


if __name__ == "__main__":
    main()
