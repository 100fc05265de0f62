"""`finback bench sampling`: a decode step's time with top-p, logprobs or a grammar, over that of a greedy one."""

import argparse
import tempfile
from typing import NamedTuple

from finback.bench.decoding import Decoder, Json, Report, make_parser, preset_flags
from finback.bench.remote import positive
from finback.bench.vocabulary import write_tokenizer
from finback.entrypoints.engine import Engine

SETTLING_STEPS = 4
COLUMNS = f"{'workload':<14}{'tokens/s':>10}{'step ms':>9}{'over greedy':>13}"

# Strings are bounded so that a random model leaves them, and the list is too long to end.
_FIELDS = {
    "name": {"type": "string", "maxLength": 40},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["author", "editor", "reader"]},
    "summary": {"type": "string", "maxLength": 300},
}
_RECORD = {"type": "object", "properties": _FIELDS, "required": list(_FIELDS), "additionalProperties": False}
SCHEMA = {"type": "array", "items": _RECORD, "minItems": 1000}


class Workload(NamedTuple):
    params: Json
    fields: Json


_SAMPLED, _TOP_P = {"temperature": 1, "ignore_eos": True}, {"top_p": 0.95}
_CONSTRAINED = {"temperature": 1, "json_schema": SCHEMA}
_LOGPROBS = {"return_logprob": True, "top_logprobs_num": 5}
GREEDY = Workload(_SAMPLED | {"temperature": 0}, {})
WORKLOADS = {
    "temperature": Workload(_SAMPLED, {}),
    "top-p": Workload(_SAMPLED | _TOP_P, {}),
    "logprobs": Workload(_SAMPLED, _LOGPROBS),
    "logprobs-20": Workload(_SAMPLED, _LOGPROBS | {"top_logprobs_num": 20}),
    "grammar": Workload(_CONSTRAINED, {}),
    "all": Workload(_CONSTRAINED | _TOP_P, _LOGPROBS),
}


def main(argv: list[str]) -> int:
    options, others = _parser().parse_known_args(argv)
    report = Report(options)
    with tempfile.TemporaryDirectory() as folder:
        # With a drafter, steps can be compared only if they verify as much.
        defaults = {"max_running_requests": options.requests, "speculative_full_verify_rows": 0}
        flags, config = preset_flags(folder, options.preset, defaults, others)
        if config.speculation is None:
            del flags["speculative_full_verify_rows"]
        write_tokenizer(folder, config.model.vocab_size)
        with Engine(**flags) as engine:
            decoder = Decoder(engine, config, options.context, options.seconds)
            time_sampling(decoder, options.requests, options.workloads, report)
    return 0


def time_sampling(decoder: Decoder, num_requests: int, names: list[str], report: Report) -> None:
    report.begin(f"with {num_requests} requests", decoder.card, COLUMNS)
    greedy_ms = 0.0
    for name, workload in [("greedy", GREEDY), *((name, WORKLOADS[name]) for name in names)]:
        found = decoder.measure(num_requests, *workload, SETTLING_STEPS)
        greedy_ms = greedy_ms or found.step_ms
        ratio = found.step_ms / greedy_ms
        row = {"workload": name, "requests": num_requests, "over_greedy": ratio, **found._asdict()}
        report.add(row, f"{name:<14}{found.tokens_per_second:>10.0f}{found.step_ms:>9.2f}{ratio:>13.3f}")


def _parser() -> argparse.ArgumentParser:
    parser = make_parser("sampling", "Times a preset's decode step under each kind of sampling, on dummy weights.")
    add = parser.add_argument
    add("--requests", type=positive, default=64, metavar="N", help="the batch's size (default: %(default)s)")
    add(
        "--workloads", choices=WORKLOADS, nargs="+", default=list(WORKLOADS), help="after greedy (default: all of them)"
    )
    return parser
