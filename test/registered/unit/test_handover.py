"""The parts of a hand-over that need no model: routes between layouts, identities, rooms, and the bootstrap port."""

import hashlib
import json
import os
import socket
from pathlib import Path

import numpy as np
import pytest
import torch
import zmq
from msgspec.structs import replace

from finback.config import resolve_config
from finback.config.secret import SECRET_VARIABLE
from finback.config.window import Pool, WindowShape
from finback.errors import RequestError, StartupError
from finback.messages.handover import Hello, prompt_digest
from finback.messages.identity import CacheIdentity
from finback.messages.requests import Extras, LogprobParams, Room, pack_ids
from finback.models.kv_cache import KVCache
from finback.scheduler.handover.network import Network
from finback.tokenizer.input_processor import InputProcessor, read_request
from finback.worker.handover.routes import find_route
from finback.worker.weights_digest import WeightsDigest, file_digest, tensor_digests
from support.fleet import LOOPBACK, free_port
from support.processes import strange_messages
from support.register import register_cpu_ci, run_tests
from support.server import TINY_V41, wait_until
from support.simulation import Simulation, prompt

pytest.importorskip("nixl_cu13")

register_cpu_ci(est_time=3)

CPU = torch.device("cpu")
WHOLE = torch.arange(3 * 2 * 2 * 4 * 3, dtype=torch.int16).view(3, 2, 2, 4, 3)  # layers, rows, parts, heads, width


@pytest.fixture(autouse=True)
def _no_secret(monkeypatch):
    monkeypatch.delenv(SECRET_VARIABLE, raising=False)


def config_of(**flags):
    return resolve_config(**{"model_path": TINY_V41, "device": "cpu", "disaggregation_mode": "decode"} | flags)


def rank_with(layers, heads):
    """Its columns, and the one page that it has of `WHOLE`."""

    def declare(pools):
        return [pools.main(layer).split_by_heads(2, 2, heads, 3, torch.int16) for layer in layers]

    cache = KVCache.allocate(declare, 2, 1, 0, CPU)
    for layer, tensor in zip(layers, cache.tensors, strict=True):
        tensor.copy_(WHOLE[layer, :, :, heads.start : heads.stop])
    page = torch.empty(1, cache.page_bytes(Pool.MAIN), dtype=torch.uint8)
    cache.read_pages(Pool.MAIN, torch.tensor([0]), page)
    return cache.columns(), page[0].numpy()


LAYOUTS = {
    "one": [(range(3), range(4))],
    "heads": [(range(3), range(first, first + 2)) for first in (0, 2)],
    "repeated heads": [(range(3), range(rank // 2, rank // 2 + 1)) for rank in range(8)],
    "stages": [(layers, range(first, first + 2)) for layers in (range(2), range(1, 3)) for first in (0, 2)],
}


@pytest.mark.parametrize("source", LAYOUTS)
def test_every_rank_finds_its_bytes_in_every_layout(source):
    columns, pages = zip(*(rank_with(*rank) for rank in LAYOUTS[source]), strict=True)
    for layout in LAYOUTS.values():
        for place, (own, expected) in enumerate(rank_with(*rank) for rank in layout):
            ranks, words, word_bytes = find_route(Pool.MAIN, own, list(columns), place)
            joined = np.concatenate([pages[rank] for rank in ranks])
            assert (joined if words is None else joined.reshape(-1, word_bytes)[words]).tobytes() == expected.tobytes()
            assert not find_route(Pool.WINDOW, own, list(columns), place).ranks


def test_ranks_that_hold_the_same_share_the_reads():
    columns, _ = rank_with(range(3), range(4))
    assert [find_route(Pool.MAIN, columns, [columns] * 2, rank).ranks for rank in range(3)] == [[0], [1], [0]]


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ({"tp_size": 2, "max_total_tokens": 512, "disable_radix_cache": True, "disaggregation_mode": "prefill"}, ""),
        ({"dtype": "float32"}, "cache format"),
        ({"page_size": 32}, "cache format"),
        ({"speculative_algorithm": "DSPARK"}, "cache format"),
        ({"enable_decoder_swa_bounded_replay": False}, "replay mode"),
        ({"enable_encoder_swa_bounded_replay": True}, "replay mode"),
        ({"json_model_override_args": {"rope_theta": 5}}, "model config"),
    ],
)
def test_an_identity_names_what_differs(flags, named):
    first, second = (CacheIdentity.of(config, "w", []) for config in (config_of(), config_of(**flags)))
    assert first.differences(second).partition(" (")[0] == named
    assert (first.digest() == second.digest()) == (not named)


def test_an_identity_covers_engrams_tokenizer_however_it_is_saved(tmp_path):
    config, tokenizer = config_of(), json.loads(Path(TINY_V41, "tokenizer.json").read_bytes())
    copy = replace(config, model=replace(config.model, folder=str(tmp_path)))

    def differences():
        (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer, indent=1), "utf-8-sig", newline="\r\n")
        return CacheIdentity.of(config, "w", []).differences(CacheIdentity.of(copy, "w", []))

    assert not differences()
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    assert differences().startswith("engram tokenizer (")


def test_an_identity_covers_the_tensors_of_a_page_but_not_their_ranks():
    def identity(layout):
        return CacheIdentity.of(config_of(), "w", [column for rank in layout for column in rank_with(*rank)[0]])

    assert len(set(map(identity, LAYOUTS.values()))) == 1
    assert identity([(range(2), range(4))]) != identity(LAYOUTS["one"])


def test_a_file_that_changes_under_its_old_time_gets_a_new_digest(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    path = tmp_path / "shard"
    for content in (b"first", b"other"):
        (tmp_path / "new").write_bytes(content)
        os.utime((tmp_path / "new").replace(path), (1, 1))
        assert file_digest(path) == file_digest(path) == hashlib.sha256(content).hexdigest()


def test_weights_that_are_replaced_while_they_load_pass_for_neither_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    shard = tmp_path / "model.safetensors"

    def loaded(meanwhile=lambda: None):
        digest = WeightsDigest(config_of())
        with digest.loading(tmp_path):
            meanwhile()
        return digest.value

    shard.write_bytes(b"old")
    assert (old := loaded()) == loaded()
    assert len({old, loaded(lambda: shard.write_bytes(b"newer")), loaded(), loaded(shard.unlink)}) == 4


def test_updates_count_by_their_values_and_not_their_order():
    first, second, third = (WeightsDigest(config_of(load_format="dummy")) for _ in range(3))
    first.note_tensors(tensor_digests([("a", torch.ones(3)), ("b", torch.zeros(3))], CPU))
    for tensors in ([("b", torch.ones(3))], [("b", torch.zeros(3))], [("a", torch.ones(3))]):
        assert second.value != first.value
        second.note_tensors(tensor_digests(tensors, CPU))
    assert second.value == first.value != third.value
    assert third.value != WeightsDigest(config_of(load_format="dummy", random_seed=1)).value


@pytest.mark.parametrize(
    ("flags", "cause"),
    [({"host": "0.0.0.0"}, SECRET_VARIABLE), ({"enable_hierarchical_cache": True}, "prefill servers alone")],
)
def test_a_launch_is_refused_by_name(flags, cause):
    with pytest.raises(StartupError, match=cause):
        config_of(**flags)


def rooms(config, **fields):
    request = read_request({"input_ids": [[5], [6]], "sampling_params": {"n": 2}, "bootstrap_host": "::1"} | fields)
    return [req.message.room for req in InputProcessor(config, None, 100).process(request)]


@pytest.mark.parametrize(("given", "numbers"), [(7, [7] * 4), ([7, 8], [7, 7, 8, 8]), ([1, 2, 3, 4], [1, 2, 3, 4])])
def test_every_sequence_has_a_room_of_its_own(given, numbers):
    found = rooms(config_of(), bootstrap_room=given, bootstrap_port=[None, None])
    assert [(room.port, room.number, room.sequence) for room in found] == [(8998, n, i) for i, n in enumerate(numbers)]


def test_halves_agree_in_their_logprobs_but_need_not_in_how_the_output_is_normalised():
    def digest(is_original, **fields):
        params = {"top_p": 0.9, "custom_params": {"return_top_p_token_ids": True}}
        body = {"input_ids": [5, 6], "sampling_params": params, "bootstrap_host": "::1", "bootstrap_room": 1}
        processor = InputProcessor(config_of(return_original_logprob=is_original), None, 1000)
        (req,) = processor.process(read_request(body | {"return_logprob": True} | fields))
        assert req.message.logprob_params.extras.renormalizes != is_original
        return prompt_digest(req.message)

    assert digest(True) == digest(False) != digest(False, logprob_start_len=0)


def test_a_room_needs_the_mode_and_beyond_loopback_the_secret():
    with pytest.raises(RequestError, match="--disaggregation-mode"):
        rooms(config_of(disaggregation_mode="null"), bootstrap_room=0)
    with pytest.raises(RequestError, match=SECRET_VARIABLE):
        rooms(config_of(), bootstrap_room=0, bootstrap_host="prefill.invalid")  # only checked: nothing connects


def test_the_bootstrap_port_hears_only_those_with_the_secret_and_runs_nothing(monkeypatch, tmp_path):
    port, heard = free_port(), []
    monkeypatch.setenv(SECRET_VARIABLE, "the secret of the fleet")
    prefill = Network(config_of(disaggregation_mode="prefill", disaggregation_bootstrap_port=port))
    friend = Network(config_of()).connect(LOOPBACK, port)
    for secret in ("the secret of another fleet", ""):
        monkeypatch.setenv(SECRET_VARIABLE, secret)
        stranger = Network(config_of()).connect(LOOPBACK, port)
        stranger.send(Hello("stranger"))
        wait_until(lambda: SECRET_VARIABLE in stranger.problem())  # noqa: B023
        stranger.close()
    with zmq.Context() as context, context.socket(zmq.DEALER) as plain:
        plain.linger = 100
        plain.connect(f"tcp://{LOOPBACK}:{port}")
        plain.send(b"\x82\xa4type\xa5Hello\xa7version\xa5plain")
    for message in strange_messages(tmp_path / "marker"):
        friend.socket.send(message[:4096])
    friend.send(Hello("friend"))
    wait_until(lambda: heard.extend(message for _, message in prefill.listener.receive()) or heard)
    assert heard == [Hello("friend")] and not (tmp_path / "marker").exists()
    friend.close()
    prefill.listener.close()


@pytest.mark.parametrize("decoder_replay", [False, True])
def test_window_pages_that_were_never_confirmed_are_not_cached(decoder_replay):
    """The hit reaches past the start of the prompt's last window, so pages that the tree knows are to be filled."""
    simulation = Simulation(window=32, window_pages=8, decoder_replay=decoder_replay, disaggregation_mode="decode")
    (group,), ids = simulation.scheduler.groups, prompt(0, 165)
    for each in (ids, prompt(1, 200), prompt(2, 200), prompt(3, 200)):  # the later ones take the first's window pages
        simulation.run(each, 1)
    half = simulation.submit(ids, room=Room(LOOPBACK, 1, 1, 0))
    simulation.send()
    (running,) = group.take_changed_halves()
    assert running.hit == 160 and not running.window_pages
    group.pages_to_fill(running, Pool.WINDOW, WindowShape.of(simulation.config).first_needed(len(ids)), 11)
    simulation.abort(half)
    assert simulation.run(ids).last.cached_tokens < 128


@pytest.mark.parametrize(
    ("decoder_replay", "extras", "hit"),
    [(True, None, 96), (False, Extras(experts_from=0), 96), (True, Extras(experts_from=0), 64)],
)
def test_choices_that_a_longer_prompt_has_skipped_come_from_the_prefill_server(decoder_replay, extras, hit):
    simulation = Simulation(window=32, decoder_replay=decoder_replay, disaggregation_mode="decode")
    longer = simulation.run(prompt(0, 200), 1).message
    fields = {"input_ids": pack_ids(longer.prompt_ids()[:100]), "logprob_params": LogprobParams(extras=extras)}
    simulation.scheduler.submit(replace(longer, key=1, room=Room(LOOPBACK, 1, 1, 0), **fields))
    simulation.send()
    assert [running.hit for running in simulation.scheduler.groups[0].take_changed_halves()] == [hit]


def test_a_busy_bootstrap_port_is_named():
    with socket.create_server((LOOPBACK, 0)) as taken, pytest.raises(StartupError, match="bootstrap-port"):
        Network(config_of(disaggregation_mode="prefill", disaggregation_bootstrap_port=taken.getsockname()[1]))


if __name__ == "__main__":
    run_tests(__file__)
