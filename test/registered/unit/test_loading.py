"""Every rank of a layout is allocated on the meta device, and their slots must account for a whole checkpoint."""

import json
import math
import re
import shutil
import subprocess
import sys
from collections import Counter, defaultdict
from itertools import combinations
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from finback.config import resolve_config
from finback.errors import StartupError
from finback.models.family import allocate, package_of
from finback.worker.checkpoint import open_weights
from finback.worker.device import storage_bytes
from support.ranks import lone_rank
from support.register import register_cpu_ci, run_tests
from support.releases import MANIFESTS, write_hollow_release

register_cpu_ci(est_time=5)

ROOT = Path(__file__).parents[3]
META = torch.device("meta")
ON_HOST = {"engram_config": {"placement": "cpu"}}
LAYOUTS = {
    "tp4": {"tp_size": 4} | ON_HOST,
    "tp8": {"tp_size": 8},
    "dp8-ep8": {"tp_size": 8, "attn_dp_size": 8, "ep_size": 8},
}
# What each release holds besides the text model: the number of tensors for each reason to skip them.
RELEASES = {
    "deepseek-v4.1-flash": {"for images": 3, "the drafter's": 2398},
    "deepseek-v4-flash": {"the drafter's": 1575},
    "deepseek-v4-flash-0731": {"the drafter's": 4705},
    "deepseek-v3.2": {"a copy of the target's": 2, "the drafter's": 1569},
}


def tiny(name):
    return ROOT / "test" / "data" / f"{name}-tiny" / "model"


def configure(folder, drafting=False, **flags):
    config = resolve_config(model_path=str(folder), device="cuda", log_level="warning", **flags)
    algorithm = "DSPARK" if config.model.drafter == "dspark" else "EAGLE"
    return configure(folder, speculative_algorithm=algorithm, **flags) if drafting else config


def load_rank(config, rank=0):
    """Returns the checkpoint's entries, and the model with the parts that it takes of them."""
    with open_weights(config) as weights:
        model, slots = allocate(config, weights, META, lone_rank(config, rank))
    return weights.entries, model, slots.parts()


def is_tiled(shape, parts):
    """Whether the distinct parts cover the tensor without overlap, and equally many ranks read each."""
    boxes = Counter(
        tuple(range(n)[part[i]] if i < len(part) else range(n) for i, n in enumerate(shape)) for part in parts
    )
    overlap = any(
        all(max(a.start, b.start) < min(a.stop, b.stop) for a, b in zip(*pair, strict=True))
        for pair in combinations(boxes, 2)
    )
    size = sum(math.prod(map(len, box)) for box in boxes)
    return size == math.prod(shape) and not overlap and len(set(boxes.values())) == 1


def audit(config):
    """Returns how many tensors no rank read, by reason."""
    parts = defaultdict(list)
    for rank in range(config.tp_size):
        entries, model, own = load_rank(config, rank)
        assert not [name for name, count in Counter(part.name for part in own).items() if count > 1]
        shares = (math.prod(part.own_shape) / math.prod(part.shape) * entries[part.name].num_bytes for part in own)
        assert storage_bytes(model, "meta") >= sum(shares), "something that is read is dropped"
        for part in own:
            parts[part.name].append(part.span)
    cuts = {repr(cut := (entries[name].shape, own)): (name, cut) for name, own in parts.items()}
    assert not [name for name, cut in cuts.values() if not is_tiled(*cut)]
    patterns = package_of(config).skipped_patterns(config)

    def reason(name):
        return next((reason for reason, pattern in patterns.items() if re.match(pattern, name)), None)

    assert not [name for name in parts if reason(name)], "these are both read and skipped"
    unread = {name: reason(name) for name in entries.keys() - parts.keys()}
    assert not [name for name, reason in unread.items() if not reason]
    return Counter(unread.values())


def test_the_audit_sees_gaps_overlaps_and_repeats():
    low, high, middle = (slice(0, 2),), (slice(2, 4),), (slice(1, 3),)
    assert is_tiled((4, 3), [low, high, low, high]) and is_tiled((4, 3), [(), ()])
    assert not any(is_tiled((4, 3), parts) for parts in ([low, low], [low, middle], [low, high, high]))


@pytest.mark.parametrize("model", ["v41", "v4", "v4-dspark", "v32"])
@pytest.mark.parametrize(("drafting", "flags"), [(False, {"attn_dp_size": 2, "ep_size": 2}), (True, ON_HOST)])
def test_ranks_account_for_a_tiny_checkpoint(model, drafting, flags):
    assert ("the drafter's" in audit(configure(tiny(model), drafting, tp_size=2, **flags))) != drafting


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    if not (source := MANIFESTS / request.param).is_dir():
        pytest.skip(f"needs {request.param}/tensors.json and config.json under FINBACK_TEST_MANIFESTS")
    write_hollow_release(source, folder := tmp_path_factory.mktemp(request.param))
    yield folder, RELEASES[request.param]
    shutil.rmtree(folder)


@pytest.mark.slow
@pytest.mark.parametrize("drafting", [True, False], ids=["drafter", "plain"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_ranks_account_for_a_release(release, layout, drafting):
    folder, skipped = release
    expected = {reason: count for reason, count in skipped.items() if not drafting or reason != "the drafter's"}
    assert audit(configure(folder, drafting, **LAYOUTS[layout])) == expected


@pytest.fixture
def with_stray(tmp_path):
    def add(name):
        shutil.copytree(tiny("v4"), tmp_path, copy_function=shutil.copyfile, dirs_exist_ok=True)
        (tmp_path / "model.safetensors.index.json").unlink()
        save_file({name: torch.zeros(1)}, tmp_path / "stray.safetensors")
        return tmp_path

    return add


@pytest.mark.parametrize("flags", [{}, {"tp_size": 2, "ep_size": 2}], ids=["alone", "ep2"])
@pytest.mark.parametrize("name", ["layers.0.attn.wo_b.bias", "layers.0.ffn.experts.{}.w1.weight", "vision.norm.weight"])
def test_an_unexpected_tensor_is_refused(with_stray, name, flags):
    name = name.format(json.loads((tiny("v4") / "config.json").read_text())["n_routed_experts"])
    with pytest.raises(StartupError, match=rf"does not use: {name}; check that config\.json"):
        load_rank(configure(with_stray(name), **flags))


def test_a_model_cut_by_an_override_warns_of_what_is_left_out(caplog):
    load_rank(configure(tiny("v4"), json_model_override_args={"num_hidden_layers": 1}))
    assert re.search(r"does not use: layers\.1\..* and \d+ more\. They are left out", caplog.text)


@pytest.mark.slow
def test_the_benchmark_runs():
    widths = {"hidden_size": 256, "moe_intermediate_size": 256, "vocab_size": 99_200, "engram_head_dim": 32}
    flags = ["--layers", "3", "--device", "cpu", "--json-model-override-args", json.dumps(widths)]
    lines = subprocess.check_output([sys.executable, ROOT / "benchmark" / "loading.py", *flags], text=True).splitlines()
    written, whole, share = (float(re.search(r"([\d.]+) GB in", line)[1]) for line in lines)
    assert written == whole > share


if __name__ == "__main__":
    run_tests(__file__)
