"""Choosing where experts go, and the flags for it."""

import json

import numpy as np
import pytest
import torch

from finback.errors import StartupError
from finback.parallel.placement import home_placement, imbalance, rebalanced, sources
from finback.planning.outline import outline_rank
from finback.worker.expert_locations import read_locations
from support.families import family_flags
from support.register import register_cpu_ci, run_tests
from support.runner import tiny_config

register_cpu_ci(est_time=2)

EP2 = {"tp_size": 2, "ep_size": 2}
NUM_LAYERS, ROW = 9, [7, 6, 5, 4, 3, 2, 1, 0, 0, 7]


def ratio(placement, loads):
    return imbalance((loads / np.bincount(placement.ravel()))[placement])


@pytest.mark.parametrize(
    ("num_experts", "num_redundant", "num_ranks"), [(384, 0, 16), (384, 32, 16), (256, 32, 32), (256, 32, 72)]
)
def test_twice_the_mean_ends_within_1_15_times_and_then_stays(num_experts, num_redundant, num_ranks):
    random, home = np.random.default_rng(0), home_placement(num_experts, num_redundant, num_ranks)
    loads = random.lognormal(8, 0.4, num_experts).astype(np.int64)
    while ratio(home, loads) < 2:
        loads[home[1]] += loads[home[1]] // 20
    placement = rebalanced(home, loads)
    assert ratio(placement, loads) <= 1.15 and set(placement.flat) == set(range(num_experts))
    assert all(len(set(own)) == len(own) for own in placement.tolist())
    assert num_ranks > 32 or (placement != home).mean() < 0.4
    assert (rebalanced(placement, random.poisson(loads)) == placement).all()
    moved = home.copy()
    for source, target in sources(home, placement):
        moved.flat[target] = home.flat[source]
    assert (moved == placement).all()


def test_one_expert_with_a_third_of_the_load_needs_copies():
    loads = np.array([383] + [2] * 383) * 100
    without, with_copies = (rebalanced(home_placement(384, count, 16), loads) for count in (0, 16))
    assert ratio(without, loads) > 5 and ratio(with_copies, loads) <= 1.15


def test_without_load_nothing_moves():
    home = home_placement(16, 4, 4)
    assert (rebalanced(home, np.zeros(16, np.int64)) == home).all()


def test_a_plan_counts_the_copies():
    none, two, four = (
        outline_rank(tiny_config(**EP2, dtype="bfloat16", ep_num_redundant_experts=count), (9, 0)).weight_bytes
        for count in (0, 2, 4)
    )
    assert two - none == pytest.approx(four - two, rel=0.05) and two > none


@pytest.mark.parametrize("form", ["text", "json", "json-with-bom", "pt"])
def test_initial_locations_in_each_form(form, tmp_path):
    given = json.dumps({"physical_to_logical_map": [ROW] * NUM_LAYERS})
    if form == "pt":
        torch.save({"physical_to_logical_map": torch.tensor([ROW] * NUM_LAYERS)}, given := str(tmp_path / "a.pt"))
    elif form != "text":
        (tmp_path / "a.json").write_text(given, "utf-8-sig" if "bom" in form else "utf-8")
        given = str(tmp_path / "a.json")
    read = read_locations(tiny_config(**EP2, ep_num_redundant_experts=2, init_expert_location=given))
    assert [row.tolist() for row in read.rows.values()] == [ROW] * NUM_LAYERS and not read.are_counts


def test_recorded_steps_are_added_up(tmp_path):
    torch.save({"rank": 0, "logical_count": torch.ones(5, NUM_LAYERS, 8, dtype=torch.int32)}, tmp_path / "a.pt")
    read = read_locations(tiny_config(**EP2, init_expert_location=str(tmp_path / "a.pt")))
    assert read.are_counts and read.rows[8].tolist() == [5] * 8


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("absent.json", "cannot read"),
        ("{", "cannot read"),
        ("[]", "must hold an object"),
        ({"logical_count": 3}, "a row of 8"),
        ({"logical_count": [[1] * 8] * 10}, "each of 9 layers"),
        ({"logical_count": [[-1] * 8] * 9}, "whole numbers"),
        ({"physical_to_logical_map": [ROW] * 9}, "a row of 8"),
        ({"physical_to_logical_map": [[0] * 8] * 9}, "layer 0 must have each of the experts 0 to 7"),
    ],
)
def test_bad_initial_locations_are_named(given, message):
    with pytest.raises(StartupError, match=message):
        read_locations(tiny_config(**EP2, init_expert_location=given if isinstance(given, str) else json.dumps(given)))


def test_flags_that_could_do_nothing_are_refused(tmp_path):
    for flags, message in [
        ({"enable_eplb": True}, "pass --ep-size"),
        (EP2 | {"ep_num_redundant_experts": 1}, "9 experts and redundant ones cannot be split 2 ways"),
        (EP2 | {"ep_num_redundant_experts": 10}, "at most 8"),
        (family_flags("gqa", tmp_path) | {"enable_eplb": True}, "DeepSeek's models alone"),
    ]:
        with pytest.raises(StartupError, match=message):
            tiny_config(**flags)


if __name__ == "__main__":
    run_tests(__file__)
