"""`finback bench speculation`: throughput with the drafter over that without, by batch size and accept length.

The server simulates nothing. On dummy weights the drafter's logits are far from the model's, but both draw with the
same noise, so the hotter a request the more often they agree. The benchmark finds the temperature for each length.
"""

import argparse
import tempfile

from finback.bench.decoding import Decoder, Json, Report, Throughput, make_parser, preset_flags
from finback.bench.remote import positive
from finback.config import resolve_config
from finback.entrypoints.engine import Engine
from finback.errors import StartupError

SETTLING_STEPS = 32  # in which the scheduler times the sizes that are new to it
# On dummy weights about half of the drafts are kept at this temperature, and their odds grow as about this power of it.
EVEN_TEMPERATURE, ODDS_EXPONENT = 2.7, 1.3
PROBED_REQUESTS, MAX_PROBES, TOLERANCE = 32, 5, 0.03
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
            for length in sorted(options.accept_lengths, reverse=True):
                temperature = find_temperature(decoder, min(PROBED_REQUESTS, sizes[0]), length, config.verify_width)
                time_drafting(decoder, length, temperature, plain, report)
    return 0


def time_plain(decoder: Decoder, sizes: list[int], report: Report) -> dict[int, float]:
    """Returns tokens a second by requests."""
    report.begin("without the drafter", decoder.card, COLUMNS)
    rates = {}
    for size in sizes:
        found = _measure(decoder, size, temperature=1.0, settling_steps=0)
        rates[size] = found.tokens_per_second
        report.add({"requests": size, "asked_accept_length": None, **found._asdict()}, _describe(size, found))
    return rates


def time_drafting(decoder: Decoder, length: float, temperature: float, plain: dict[int, float], report: Report) -> None:
    title = f"at an accept length of {length:g} (temperature {temperature:.2f})"
    report.begin(title, decoder.card, COLUMNS + DRAFT_COLUMNS)
    for size, plain_rate in plain.items():
        found = _measure(decoder, size, temperature, SETTLING_STEPS)
        ratio = found.tokens_per_second / plain_rate
        seen = "-" if found.accept_length is None else f"{found.accept_length:.2f}"
        row = {"requests": size, "asked_accept_length": length, "temperature": temperature, "over_plain": ratio}
        figures = f"{found.drafts_per_step:>8.2f}{found.tokens_per_step:>8.2f}{seen:>15}{ratio:>12.3f}"
        report.add(row | found._asdict(), _describe(size, found) + figures)


def find_temperature(decoder: Decoder, num_requests: int, length: float, width: int) -> float:
    """Corrects a guess by the lengths that it gives. `width` is the greatest length."""

    def odds(accept_length: float) -> float:
        return max(accept_length - 1, 0.01) / max(width - accept_length, 0.01)

    temperature = EVEN_TEMPERATURE * odds(length) ** (1 / ODDS_EXPONENT)
    for _ in range(MAX_PROBES):
        found = _measure(decoder, num_requests, temperature, settling_steps=0).accept_length
        if found is None:  # drafting does not pay here, and each row will show the length that it saw
            break
        temperature *= (odds(length) / odds(found)) ** (1 / ODDS_EXPONENT)
        if abs(found / length - 1) < TOLERANCE:
            break
    return temperature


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
