"""Times our all-reduce as a rank of TP8 runs it, without the links: `python benchmark/all_reduce.py`.

Its eight mailboxes are on the one card, so a hop costs a round trip to L2 and not to a peer.
"""

from functools import partial

from timing import DEVICE, OURS, Calls, Row, Table, normal, report

from finback.parallel.symmetric import CustomAllReduce

HIDDEN, NUM_RANKS, NUM_CALLS = 5120, 8, 20


def all_reduces(num_tokens: int) -> Calls:
    reduce = CustomAllReduce.looped_back(NUM_RANKS, DEVICE, num_tokens)
    return [partial(reduce, normal(num_tokens, HIDDEN))] * NUM_CALLS


if __name__ == "__main__":
    rows = [Row(f"{count} rows", {OURS: partial(all_reduces, count)}) for count in (1, 8, 9, 64, 384, 1536)]
    report([Table("All-reduce on one card", rows)])
