"""The report of `finback doctor`: each error beside its limit, and last the problems."""

import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

from finback.doctor.findings import Findings
from finback.roofline import Ceilings
from finback.worker.self_test.verdicts import Check, Measure, Run

Row = Sequence[str]


class Report(Struct):
    host: dict[str, str]
    launch: dict[str, str]
    ranks: dict[int, Findings]
    refusal: str = ""  # why no rank was started

    def problems(self) -> list[str]:
        ranks_by_problem = _ranks_by((rank, each) for rank, found in self.ranks.items() for each in _problems(found))
        return [*filter(None, [self.refusal]), *(f"{ranks}: {problem}" for problem, ranks in ranks_by_problem)]

    def __str__(self) -> str:
        sections = {
            "Versions": _table(list(self.host.items())),
            "Launch": _table(list(self.launch.items())),
            "Cards": self._cards(),
            "Links": self._links(),
            "Self-test, on random weights": self._self_test(),
            "Timings of one launch with a cold L2 cache": self._timings(),
            "Ops, on the model's weights": _checks([each for one in self.ranks.values() for each in one.run.checks]),
            "Sublayers: the median row's error against the twins without quantisers": self._sublayers(),
            "Matrices on the slower GEMM": sorted({name for one in self.ranks.values() for name in one.slow_matrices}),
            "Tracebacks": self._tracebacks(),
            "Problems": self.problems(),
        }
        texts = [f"{title}\n{textwrap.indent(chr(10).join(lines), '  ')}" for title, lines in sections.items() if lines]
        return "\n\n".join([*texts, "FAILED" if sections["Problems"] else "PASSED"])

    def _sample_runs(self) -> list[Run]:
        """Ranks that share a card share its verdict."""
        verdicts = {found.verdict.time: found.verdict for found in self.ranks.values() if found.verdict}
        return [run for verdict in verdicts.values() for run in verdict.runs]

    def _cards(self) -> list[str]:
        def describe(card: dict[str, str]) -> str:
            return ", ".join([card["name"], *(f"{key} {card[key]}" for key in card if key not in ("name", "id"))])

        cards = _ranks_by((rank, describe(found.card)) for rank, found in self.ranks.items() if found.card)
        return [f"{ranks}: {card}" for card, ranks in cards]

    def _links(self) -> list[str]:
        links = next((found.links for found in self.ranks.values() if found.links), None)
        return _table([("all-reduce", str(links.all_reduce)), ("exchange", str(links.exchange))]) if links else []

    def _self_test(self) -> list[str]:
        def describe(found: Findings) -> str:
            if (verdict := found.verdict) is None:
                return "not run" if found.has_kernels or not found.card else "the CPU runs the twins, and no kernel"
            count, compiling = len(verdict.runs[-1].checks), sum(run.compile_seconds for run in verdict.runs)
            return f"{count} checks in {verdict.seconds:.1f} s, of which {compiling:.1f} s compiled or loaded kernels"

        outcomes = _ranks_by((rank, describe(found)) for rank, found in self.ranks.items())
        checks = [check for run in self._sample_runs() for check in run.checks]
        return [*(f"{ranks}: {outcome}" for outcome, ranks in outcomes), *_checks(checks)]

    def _timings(self) -> list[str]:
        """Of the fewest and the most rows, on the card where each took longest."""
        groups: dict[tuple[str, str], dict[int, tuple[float, float]]] = defaultdict(dict)
        rates: dict[Ceilings, None] = {}
        for check in (check for run in self._sample_runs() for check in run.checks):
            if (timing := check.timing) is not None:
                times, floor = groups[check.op, check.weight], timing.cost.seconds(timing.ceilings)
                times[check.num_rows] = max((timing.seconds, floor), times.get(check.num_rows, (0.0, 0.0)))
                rates[timing.ceilings] = None
        rows: list[Row] = [("op", "weight", "rows", "us", "floor", "ratio")]
        for group, times in sorted(groups.items()):
            for count in sorted({min(times), max(times)}):
                seconds, floor = times[count]
                rows.append(
                    (*group, str(count), f"{seconds * 1e6:.1f}", f"{floor * 1e6:.1f}", f"{seconds / floor:.1f}")
                )
        ceilings = [
            f"{each.card}: copies {each.copy_bytes_per_second / 1e12:.2f} TB/s, "
            f"BF16 {each.bf16_flops / 1e12:.0f} TFLOPS, FP8 {each.fp8_flops / 1e12:.0f} TFLOPS"
            for each in rates
        ]
        return [*ceilings, *_table(rows)] if groups else []

    def _sublayers(self) -> list[str]:
        """Each on the rank where it came nearest to its limit."""
        compared = [found for found in self.ranks.values() if found.sublayers]
        if not compared:
            return []
        rows: list[Row] = [("sublayer", "twins", "kernels", "limit", "")]
        by_name = defaultdict(list)  # a pipeline's stages have different ones
        for sublayer in (sublayer for found in compared for sublayer in found.sublayers):
            by_name[sublayer.name].append(sublayer)
        for versions in by_name.values():
            worst = max(versions, key=lambda each: each.measure.share)
            rows.append((worst.name, f"{worst.twins_error:.3g}", *_figures(worst.measure)))
        mean = max((found.mean_error for found in compared), key=lambda measure: measure.share)
        return _table([*rows, ("mean", "", *_figures(mean))])

    def _tracebacks(self) -> list[str]:
        runs = [*self._sample_runs(), *(found.run for found in self.ranks.values())]
        by_op = {check.op: check for run in runs for check in run.checks if check.details}
        return [f"{check}\n{textwrap.indent(check.details.rstrip(), '  ')}" for check in by_op.values()]


def _problems(found: Findings) -> Iterator[str]:
    if (verdict := found.verdict) is not None:
        for name, failure in verdict.withdrawn.items():
            yield f"a launch replaces {name} with the next provider, because of {failure}"
        yield from (f"a launch ends, because no other kernel serves {each}" for each in verdict.unserved.values())
        yield from (f"the self-test is incomplete: {gap}" for gap in verdict.gaps)
    if found.links is not None:
        for name, link in (("all-reduce", found.links.all_reduce), ("exchange", found.links.exchange)):
            if link.failed:
                yield f"the {name} falls back to {link}"
    yield from (f"on the model's weights, {failure}" for failure in found.run.failures)
    yield from (f"the checks are incomplete: {gap}" for gap in found.run.gaps)
    if found.sublayers:
        measures = (*(sublayer.measure for sublayer in found.sublayers), found.mean_error)
        yield from (str(measure) for measure in measures if measure.share > 1)


def _checks(checks: list[Check]) -> list[str]:
    """For each op and set of kernels, each measure where it came nearest to its limit."""
    groups: dict[tuple[str, tuple[str, ...]], list[Check]] = defaultdict(list)
    for check in checks:
        groups[check.op, check.kernels].append(check)
    rows: list[Row | str] = [("  measure", "error", "limit", "", "rows", "where")]
    for (op, kernels), group in sorted(groups.items()):
        outcome = min((check.outcome for check in group), key=["failed", "unchecked", "passed"].index)
        effort = f"{len(group)} calls in {sum(check.seconds for check in group):.1f} s"
        rows.append(f"{op} by {', '.join(kernels) or 'PyTorch'}: {'ok' if outcome == 'passed' else outcome}, {effort}")
        nearest: dict[str, tuple[Measure, Check]] = {}
        for measure, check in [(each, call) for call in group for each in call.measures]:
            if measure.name not in nearest or measure.share > nearest[measure.name][0].share:
                nearest[measure.name] = measure, check
        inexact = [(measure, check) for measure, check in nearest.values() if measure.error or measure.limit]
        for measure, check in inexact:
            where = (str(check.num_rows), check.place) if measure.error else ("", "")
            rows.append((f"  {measure.name}", *_figures(measure), *where))
        if len(inexact) < len(nearest):
            rows.append(("  integers or repeats that differ", "0", "0", "", "", ""))
        rows += dict.fromkeys(f"  {check.crash or check.gap}" for check in group if check.crash or check.gap)
    return _table(rows) if groups else []


def _figures(measure: Measure) -> tuple[str, str, str]:
    return f"{measure.error:.3g}", f"{measure.limit:.3g}", "OVER" if measure.share > 1 else ""


def _ranks_by(pairs: Iterable[tuple[int, str]]) -> list[tuple[str, str]]:
    """Each distinct text, with the ranks that have it."""
    ranks: dict[str, list[str]] = defaultdict(list)
    for rank, text in pairs:
        ranks[text].append(str(rank))
    return [(text, f"rank{'s' * (len(each) > 1)} {', '.join(each)}") for text, each in ranks.items()]


def _table(rows: Sequence[Row | str]) -> list[str]:
    """A plain string spans the columns."""
    widths = [max(map(len, column)) for column in zip(*(row for row in rows if not isinstance(row, str)), strict=True)]
    return [row if isinstance(row, str) else "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
