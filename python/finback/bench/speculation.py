"""`finback bench speculation`: throughput with the drafter over that without, by batch size and accept length.

The server simulates nothing. On dummy weights the drafter's logits are unrelated to the model's, but both draw with the
same noise, so the hotter a request the more often they agree. The benchmark finds the temperature for each length.
"""

import argparse
import math
import tempfile
from statistics import NormalDist

import numpy as np

from finback.bench.decoding import Decoder, Json, Report, Throughput, make_parser, preset_flags
from finback.bench.remote import positive
from finback.config import Config, resolve_config
from finback.entrypoints.engine import Engine
from finback.errors import StartupError

SETTLING_STEPS = 32  # in which the scheduler times the sizes that are new to it
# Agreement is measured where drafting surely pays: at the first temperature, and then near this chance.
FIRST_TEMPERATURE, PROBED_CHANCE, PROBED_REQUESTS = 30.0, 0.85, 32
COLUMNS = f"{'requests':>8}{'tokens/s':>10}{'step ms':>9}"
DRAFT_COLUMNS = f"{'drafts':>8}{'tokens':>8}{'accept length':>15}{'over plain':>12}"


def main(argv: list[str]) -> int:
    options, others = _parser().parse_known_args(argv)
    report, sizes = Report(options), sorted(set(options.requests), reverse=True)
    with tempfile.TemporaryDirectory() as folder:
        defaults = {"max_running_requests": sizes[0], "speculative_full_verify_rows": 1}
        flags, config = preset_flags(folder, options.preset, defaults, others)
        flags.setdefault("speculative_algorithm", "DSPARK" if config.model.drafter == "dspark" else "EAGLE")
        config = resolve_config(**flags)
        if max(options.accept_lengths) >= config.verify_width:
            raise StartupError(f"--accept-lengths must be below {config.verify_width}, the drafts of a step plus 1")
        with Engine(**{name: value for name, value in flags.items() if not name.startswith("speculative_")}) as engine:
            plain = time_plain(Decoder(engine, config, options.context, options.seconds), sizes, report)
        with Engine(**flags) as engine:
            decoder = Decoder(engine, config, options.context, options.seconds)
            spread = measure_spread(decoder, min(PROBED_REQUESTS, sizes[0]))
            for length in sorted(options.accept_lengths, reverse=True):
                time_drafting(decoder, config, spread, length, plain, report)
    return 0


def time_plain(decoder: Decoder, sizes: list[int], report: Report) -> dict[int, float]:
    """Returns tokens a second by requests."""
    report.begin("without the drafter", decoder.card, COLUMNS)
    rates = {}
    for size in sizes:
        found = _measure(decoder, size, temperature=1.0, settling_steps=0)
        rates[size] = found.tokens_per_second
        report.add({"requests": size, "accept_length": None, **found._asdict()}, _describe(size, found))
    return rates


def time_drafting(
    decoder: Decoder, config: Config, spread: float, length: float, plain: dict[int, float], report: Report
) -> None:
    chances = np.linspace(0, 1, 1001)
    chance = float(np.interp(length, _accept_length(chances, config.verify_width), chances))
    temperature = spread / _deviation(chance)
    title = f"at an accept length of {length:g} (temperature {temperature:.2f})"
    report.begin(title, decoder.card, COLUMNS + DRAFT_COLUMNS)
    for size, plain_rate in plain.items():
        found = _measure(decoder, size, temperature, SETTLING_STEPS)
        ratio = found.tokens_per_second / plain_rate
        seen = "-" if found.acceptance is None else f"{_accept_length(found.acceptance, config.verify_width):.2f}"
        row = {"requests": size, "accept_length": length, "temperature": temperature, "over_plain": ratio}
        figures = f"{found.drafts_per_step:>8.2f}{found.tokens_per_step:>8.2f}{seen:>15}{ratio:>12.3f}"
        report.add(row | found._asdict(), _describe(size, found) + figures)


def measure_spread(decoder: Decoder, num_requests: int) -> float:
    """The deviation of the drafter's logits from the model's, at a temperature of 1."""
    temperature = FIRST_TEMPERATURE
    for _ in range(2):
        chance = _measure(decoder, num_requests, temperature, settling_steps=0).acceptance
        if chance is None:
            raise RuntimeError("nothing was drafted, even with nearly all drafts right; raise --seconds")
        spread = temperature * _deviation(chance)
        temperature = spread / _deviation(PROBED_CHANCE)
    return spread


def agreement(deviation: float) -> float:
    """The chance that two draws with the same Gumbel noise agree, if their logits differ by this normal deviation.

    A token with probabilities p and q wins both with a chance of p / sum(max(p', q' * p / q)) over all tokens.
    """
    normal, total, num_points = NormalDist(), 0.0, 200
    for point in range(num_points):
        score = normal.inv_cdf((point + 0.5) / num_points)
        ratio = math.exp(deviation * score + deviation**2 / 2)  # p / q of a token that is drawn from p
        total += 1 / (normal.cdf(-score) + ratio * normal.cdf(score + deviation))
    return total / num_points


def _deviation(chance: float) -> float:
    deviations = np.geomspace(8, 0.01, 80)
    return float(np.interp(chance, [agreement(deviation) for deviation in deviations], deviations))


def _accept_length(chance: np.ndarray | float, width: int) -> np.ndarray:
    """A step's tokens if all drafts were verified."""
    return np.polyval(np.ones(width), chance)


def _measure(decoder: Decoder, num_requests: int, temperature: float, settling_steps: int) -> Throughput:
    params: Json = {"temperature": temperature, "ignore_eos": True}
    return decoder.measure(num_requests, params, {}, settling_steps)


def _describe(size: int, found: Throughput) -> str:
    return f"{size:>8}{found.tokens_per_second:>10.0f}{found.step_ms:>9.2f}"


def _parser() -> argparse.ArgumentParser:
    parser = make_parser("speculation", "Times a preset's decoding with and without its drafter, on dummy weights.")
    add, default = parser.add_argument, " (default: %(default)s)"
    add("--requests", type=positive, nargs="+", default=[1, 4, 16, 64, 256], metavar="N", help="batch sizes" + default)
    meaning = "tokens a step, were all drafts verified"
    add("--accept-lengths", type=_length, nargs="+", default=[1.5, 3.5], metavar="L", help=meaning + default)
    return parser


def _length(text: str) -> float:
    if not float(text) > 1:
        raise argparse.ArgumentTypeError(f"{text} is not above 1")
    return float(text)
