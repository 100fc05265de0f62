"""Counts the requests whose ids and logprobs under mixed load have the bits that they had alone.

    python benchmark/determinism.py --preset v41-slice --drafter DSPARK

Any flag of `finback serve` goes to the engine. It fails if any request differs.
"""

import argparse
import asyncio
import json
import random
import sys
import tempfile
from pathlib import Path
from typing import Any

from finback import Engine
from finback.bench.presets import PRESETS
from finback.config import resolve_config
from finback.entrypoints.command_line import read_command_line

Json = dict[str, Any]

SAMPLINGS: tuple[Json, ...] = (
    {"temperature": 0},
    {"temperature": 1},
    {"temperature": 0, "logit_bias": {"5": 30, "6": 30}},  # so that a random drafter is often right
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 1.2, "top_k": 20, "frequency_penalty": 0.5},
)
CLIENTS = (3, 24, 70, 200)  # the load goes through these in turn, with ever more requests
RETRACTION_INTERVAL = 50  # requests
NUM_SHOWN = 10


def make_requests(count: int, vocab_size: int, longest: int) -> list[Json]:
    """A third of the prompts begin as the one before does."""
    draw, requests, prompt = random.Random(0), [], []
    for number in range(count):
        shared = prompt[: draw.randint(0, len(prompt))] if number % 3 == 2 else []
        prompt = (shared + draw.choices(range(vocab_size), k=round(longest ** (draw.random() ** 0.5))))[:longest]
        length = {"max_new_tokens": 200 if number % 7 == 0 else draw.randint(1, 32), "ignore_eos": True}
        sampling = SAMPLINGS[number % len(SAMPLINGS)] | length | {"sampling_seed": number}
        requests.append(
            {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True, "top_logprobs_num": 2}
        )
    return requests


def bits(reply: Json, side: str = "output", start: int = 0) -> str:
    """A float's `repr` keeps all its bits."""
    return repr([reply["meta_info"][f"{side}_{field}_logprobs"][start:] for field in ("token", "top")])


def first_change(meta: Json, alone: Json) -> str:
    pairs = zip(meta["output_token_logprobs"], alone["output_token_logprobs"], strict=True)
    change = next((f"token {place} is {own}, not {old}" for place, (own, old) in enumerate(pairs) if own != old), None)
    history = ", ".join(f"{field} {meta[field]}" for field in ("prompt_tokens", "cached_tokens", "num_retractions"))
    return f"{change or 'its top logprobs differ'}; {history}"


async def serve(engine: Engine, requests: list[Json], num_clients: int) -> list[Json]:
    clients = asyncio.Semaphore(num_clients)

    async def ask(number: int, request: Json) -> Json:
        async with clients:
            reply = await engine.async_generate(**request)
            if number % RETRACTION_INTERVAL == 0:  # of all that are running
                await asyncio.to_thread(engine.pause_generation, mode="retract")
                await asyncio.to_thread(engine.continue_generation)
            return reply

    return await asyncio.gather(*(ask(*numbered) for numbered in enumerate(requests, 1)))


def under_load(name: str, engine: Engine, requests: list[Json], alone: list[Json], count: int) -> bool:
    """Half of the requests have a salt of their own, and so miss the prefix cache."""
    draw, replies = random.Random(1), []
    order = draw.sample([index % len(requests) for index in range(count)], count)
    load = [requests[index] | {"cache_salt": f"{place % 2 * place}"} for place, index in enumerate(order)]
    for turn, num_clients in enumerate(CLIENTS):
        part = load[count * turn**2 // len(CLIENTS) ** 2 : count * (turn + 1) ** 2 // len(CLIENTS) ** 2]
        replies += asyncio.run(serve(engine, part, num_clients))
    changed = [(index, reply) for index, reply in zip(order, replies, strict=True) if bits(reply) != bits(alone[index])]
    for index, reply in changed[:NUM_SHOWN]:
        print(f"request {index}: {first_change(reply['meta_info'], alone[index]['meta_info'])}")
    num_same = count - len(changed)
    hits, retracted, accepted = (
        sum(bool(reply["meta_info"].get(field)) for reply in replies)
        for field in ("cached_tokens", "num_retractions", "spec_num_correct_drafts")
    )
    events = f"{hits} hit the prefix cache, {retracted} were retracted and {accepted} had drafts accepted"
    print(f"{name}: {num_same} of {count} requests kept their bits; {events}", flush=True)
    return num_same == count


def scoring(engine: Engine, requests: list[Json], alone: list[Json]) -> bool:
    """Only the first two kinds of sampling report raw logprobs, as a prompt's are."""
    pairs = [pair for number, pair in enumerate(zip(requests, alone, strict=True)) if number % len(SAMPLINGS) < 2]
    whole = [
        request
        | {"input_ids": request["input_ids"] + reply["output_ids"], "sampling_params": {"max_new_tokens": 1}}
        | {"logprob_start_len": len(request["input_ids"]) - 1}
        for request, reply in pairs
    ]
    scored = asyncio.run(serve(engine, whole, max(CLIENTS)))
    num_same = sum(bits(score, "input", 1) == bits(reply) for score, (_, reply) in zip(scored, pairs, strict=True))
    print(f"scoring: {num_same} of {len(pairs)} finished sequences gave the bits of their decoding", flush=True)
    return num_same == len(pairs)


def run(flags: Json, num_requests: int, num_distinct: int, longest: int, drafter: str | None = None) -> bool:
    config = resolve_config(**flags)
    requests = make_requests(num_distinct, config.model.vocab_size, longest)
    with Engine(**flags) as engine:
        alone = [engine.generate(**request, cache_salt=f"alone {number}") for number, request in enumerate(requests)]
        passed = [under_load("mixed load", engine, requests, alone, num_requests)]
        if not config.enable_decoder_swa_bounded_replay:
            passed.append(scoring(engine, requests, alone))
    if drafter:
        with Engine(**flags, speculative_algorithm=drafter) as engine:
            passed.append(under_load("with the drafter", engine, requests, alone, num_requests))
    return all(passed)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--preset", choices=PRESETS, help="with random weights, in place of --model-path")
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--distinct", type=int, default=50, help="each runs alone first")
    parser.add_argument("--longest-prompt", type=int, default=6000)
    parser.add_argument("--drafter", help="repeat the load on a second engine, with this --speculative-algorithm")
    parser.add_argument("--default-mode", action="store_true", help="leave --enable-deterministic-inference off")
    options, others = parser.parse_known_args()
    flags: Json = {"enable_deterministic_inference": not options.default_mode, "skip_tokenizer_init": True}
    with tempfile.TemporaryDirectory() as folder:
        if options.preset:
            Path(folder, "config.json").write_text(json.dumps(PRESETS[options.preset].settings))
            flags |= {"model_path": folder, "load_format": "dummy"}
        flags |= read_command_line(others)
        return int(not run(flags, options.requests, options.distinct, options.longest_prompt, options.drafter))


if __name__ == "__main__":
    sys.exit(main())
