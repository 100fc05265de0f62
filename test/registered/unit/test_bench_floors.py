"""The benchmark's floors against figures worked out separately for the H100 and H200."""

from collections import Counter

import msgspec
import pytest

from finback.bench import links
from finback.bench.costs import V4Costs, V32Costs, V41Costs
from finback.bench.presets import PRESETS, Workload
from finback.models.deepseek_v41.config import read_hf_config
from finback.parallel import symmetric
from finback.roofline import Ceilings
from finback_kernels.exchange.all_reduce import one_shot_bytes
from support.register import register_cpu_ci, run_tests

register_cpu_ci(est_time=5)

H100 = Ceilings("H100", 3.04e12, 774e12, 1379e12)
H200 = Ceilings("H200", 4.3e12, 774e12, 1379e12)


def cost_model(preset):
    read_hf_config(PRESETS[preset].settings)
    return msgspec.convert(PRESETS[preset].settings, V41Costs)


@pytest.mark.parametrize(
    ("preset", "workload", "gigabytes", "h100_ms", "h200_ms"),
    [
        ("v41-slice", "decode-1", 12.9, 4.24, 3.00),
        ("v41-slice", "decode-8", 32.1, 10.6, 7.5),
        ("v41-slice", "decode-64", 45.0, 14.8, 10.5),
        ("v41-slice", "verify-1", 28.3, 9.3, 6.6),
        ("v41-slice", "prefill-512", None, 14.5, 12.2),
        ("v41-slice", "prefill-8192", None, 118, 116),
        ("v41-tp8-rank", "decode-1", 2.6, 0.85, 0.60),
    ],
)
def test_floors(preset, workload, gigabytes, h100_ms, h200_ms):
    workload = Workload.parse(workload)
    stages = cost_model(preset).stages(workload, decoder_replay=True, verify_width=6 if workload.verifies else 1)
    floors_ms = [1e3 * sum(stage.seconds(card) for stage in stages) for card in (H100, H200)]
    assert floors_ms == pytest.approx([h100_ms, h200_ms], rel=0.015)
    if gigabytes:
        assert stages[0].num_bytes / 1e9 == pytest.approx(gigabytes, abs=0.05)


@pytest.mark.parametrize(
    ("preset", "costs", "release", "released_bytes"),
    [
        ("v4-slice", V4Costs, {"n_routed_experts": 256}, 156_015_698_140),
        ("v32-slice", V32Costs, {"n_routed_experts": 256, "num_hidden_layers": 61}, 674_032_381_632),
    ],
)
def test_a_slice_fits_one_card_and_grows_to_the_released_size(preset, costs, release, released_bytes):
    """The released sizes are the sums over the checkpoints' tensors, without their draft layers."""
    settings = PRESETS[preset].settings
    assert msgspec.convert(settings | release, costs).packed_bytes() == pytest.approx(released_bytes, rel=0.001)
    model = msgspec.convert(settings, costs)
    assert model.packed_bytes() < 60e9
    (step,) = model.stages(Workload.parse("prefill-512"), decoder_replay=False)  # reads all but the embedding
    assert step.num_bytes == pytest.approx(model.packed_bytes() - 2 * model.vocab_size * model.hidden_size, rel=0.002)


@pytest.mark.parametrize(
    ("preset", "costs", "bytes_per_token"),
    [("v4-slice", V4Costs, 21 * 68 / 4 + 20 * 528 / 128), ("v32-slice", V32Costs, 32 * 129)],
)
def test_past_top_k_decoding_reads_only_more_index_keys_and_dense_entries(preset, costs, bytes_per_token):
    model = msgspec.convert(PRESETS[preset].settings, costs)
    (near,), (far,) = (model.stages(Workload(1, context), decoder_replay=False) for context in (4096, 8192))
    assert (far.num_bytes - near.num_bytes) / 4096 == pytest.approx(bytes_per_token)


def test_without_replay_every_layer_runs_every_row():
    model, workload = cost_model("v41-slice"), Workload.parse("prefill-8192")
    (whole,), (body, _) = (model.stages(workload, decoder_replay=replay) for replay in (False, True))
    assert whole.seconds(H100) / body.seconds(H100) == pytest.approx(2, rel=0.03)


def test_the_links_are_modelled_for_each_all_reduce_by_the_kernels_own_limits():
    model = cost_model("v41-tp8-rank")
    decode, prefill = (
        model.all_reduces(Workload.parse(name), decoder_replay=True) for name in ("decode-1", "prefill-512")
    )
    assert Counter(decode) == {10_240: 81, 12_288: 2}  # two for each layer, the embedding's and Engram's
    assert Counter(prefill) == {512 * 10_240: 41, 128 * 10_240: 40, 512 * 12_288: 2}
    assert links.link_seconds([10_240], 8) == pytest.approx(2.3e-6 + 7 * 20_480 / 360e9)
    assert links.link_seconds([655_360], 8) == pytest.approx(4.6e-6 + 14 * 81_920 / 360e9)
    assert (8 * one_shot_bytes(8), symmetric.MAX_PREFILL_BYTES) == (links.ONE_SHOT_BYTES, links.MAX_PREFILL_BYTES)


if __name__ == "__main__":
    run_tests(__file__)
