"""Which expert each of a layer's slots should hold. Host arithmetic only.

A *placement* is an array [ranks, slots of a rank] of expert ids, in which every expert occurs. An expert's load is
shared equally by its copies. All arithmetic is in integers, so that ranks on any CPUs reach the same placement.
"""

import numpy as np

TOLERANCE_PERCENT = 3  # a rank this far above the mean is left alone, and a smaller gain than this moves nothing
_UNITS = 1024  # of load for each choice, so that dividing it among copies loses next to nothing


def home_placement(num_experts: int, num_redundant: int, num_ranks: int) -> np.ndarray:
    """What is loaded: each rank has its run of the experts, and in its spare slots the ones that follow."""
    num_slots = min(-(-(num_experts + num_redundant) // num_ranks), num_experts)
    firsts = np.arange(num_ranks) * num_experts // num_ranks
    return (firsts[:, None] + np.arange(num_slots)) % num_experts


def expert_loads(placement: np.ndarray, slot_loads: np.ndarray) -> np.ndarray:
    """Adds up what each expert's copies served."""
    loads = np.zeros(placement.max() + 1, np.int64)
    np.add.at(loads, placement, slot_loads)
    return loads


def imbalance(slot_loads: np.ndarray) -> float:
    """The busiest rank's load over the mean."""
    by_rank = slot_loads.sum(1)
    return float(by_rank.max() / by_rank.mean()) if by_rank.any() else 1.0


def rebalanced(placement: np.ndarray, loads: np.ndarray) -> np.ndarray:
    """A placement that spreads the experts' `loads`. It starts from `placement`, so that few experts have to move."""
    loads = loads.astype(np.int64) * _UNITS
    better = _with_swaps(_with_copies(placement, loads), loads)
    before, after = (_slot_loads(each, loads).sum(1).max() for each in (placement, better))
    return better if _exceeds(before, after) else placement


def sources(old: np.ndarray, new: np.ndarray) -> list[tuple[int, int]]:
    """For each slot that changes, the slot of `old` to fill it from, and itself. Slots are numbered over all ranks.

    A copy on the same rank is taken first, and otherwise the one whose rank has the least to send.
    """
    num_slots, num_sent, moves = old.shape[1], [0] * len(old), []
    for target in np.flatnonzero(old != new).tolist():
        copies = np.flatnonzero(old == new.flat[target]).tolist()
        costs = [-1 if copy // num_slots == target // num_slots else num_sent[copy // num_slots] for copy in copies]
        source = copies[costs.index(min(costs))]
        num_sent[source // num_slots] += 1
        moves.append((source, target))
    return moves


def _exceeds(load: int, other: int) -> bool:
    return 100 * int(load) > (100 + TOLERANCE_PERCENT) * int(other)


def _slot_loads(placement: np.ndarray, loads: np.ndarray) -> np.ndarray:
    return (loads // np.bincount(placement.ravel()))[placement]


def _with_copies(placement: np.ndarray, loads: np.ndarray) -> np.ndarray:
    """Takes the spare slots from the experts that no longer earn them, and gives them to the most loaded."""
    wanted = np.ones_like(loads)
    for _ in range(placement.size - len(loads)):
        wanted[np.where(wanted < len(placement), loads // wanted, -1).argmax()] += 1
    placement, copies = placement.copy(), np.bincount(placement.ravel())
    for rank in np.argsort(_slot_loads(placement, loads).sum(1), kind="stable"):
        for slot, expert in enumerate(placement[rank].tolist()):
            if copies[expert] > wanted[expert]:
                copies[expert] -= 1
                per_copy = loads // copies
                per_copy[np.delete(placement[rank], slot)] = -1  # a second copy on one rank spreads nothing
                placement[rank, slot] = per_copy.argmax()
                copies[placement[rank, slot]] += 1
    return placement


def _with_swaps(placement: np.ndarray, loads: np.ndarray) -> np.ndarray:
    """Lets the busiest rank trade an expert with another rank, while that leaves both with less than it had."""
    placement, shares = placement.copy(), _slot_loads(placement, loads)
    for _ in range(placement.size):
        by_rank = shares.sum(1)
        busiest = by_rank.argmax()
        if not _exceeds(by_rank[busiest] * len(by_rank), by_rank.sum()):
            break
        # By the busiest rank's slot, the other rank, and its slot.
        shed = shares[busiest, :, None, None] - shares
        peaks = np.maximum(by_rank[busiest] - shed, by_rank[:, None] + shed)
        is_same = placement[busiest, :, None, None] == placement
        peaks[is_same.any(2, keepdims=True) | is_same.any(0)] = by_rank[busiest]  # either rank has it already
        slot, other, other_slot = np.unravel_index(peaks.argmin(), peaks.shape)
        if peaks[slot, other, other_slot] >= by_rank[busiest]:
            break
        for array in (placement, shares):
            array[busiest, slot], array[other, other_slot] = array[other, other_slot], array[busiest, slot]
    return placement
