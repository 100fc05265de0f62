"""What the kernel benchmarks share: the timer, and tables in which a failure costs one cell.

A case is a list of calls on distinct inputs. They run back to back in one CUDA graph, as in a model, after a read that
empties L2. A figure is the median of five replays over the number of calls.
"""

import functools
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from finback.worker.ceilings import measure_ceilings

DEVICE = torch.device("cuda", 0)
OURS = "finback"
REST = 10  # idle time over busy time; at its power limit a card slows by a tenth, which would favour what runs first

Calls = list[Callable[[], object]]


class Row(NamedTuple):
    label: str
    cases: dict[str, Callable[[], Calls]]  # by column; inputs are made only when their turn comes
    num_flops: float = 0
    num_bytes: float = 0  # read plus written, at the least


class Table(NamedTuple):
    title: str
    rows: list[Row]


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def ints(*shape: int, low: int = 0, high: int, dtype: torch.dtype = torch.int32) -> Tensor:
    return torch.randint(low, high, shape, dtype=dtype, device=DEVICE)


def arange(*bounds: int) -> Tensor:
    return torch.arange(*bounds, dtype=torch.int32, device=DEVICE)


def num_calls(num_rows: int) -> int:
    """Enough to hide the few microseconds that a replay costs."""
    return 16 if num_rows <= 512 else 2


@functools.cache
def _larger_than_l2() -> Tensor:
    return torch.zeros(2**26, device=DEVICE)


def microseconds(calls: Calls) -> float:
    for call in calls:  # compiles
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    graph.replay()
    times = []
    for _ in range(5):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        _larger_than_l2().max()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(1000 * start.elapsed_time(end))
        time.sleep(REST * times[-1] / 1e6)
    return statistics.median(times) / len(calls)


def _measure(name: str, case: Callable[[], Calls]) -> float | str:
    try:
        result: float | str = microseconds(case())
    except ModuleNotFoundError as error:
        result = f"no {error.name}"
    except Exception:
        traceback.print_exc(limit=-4)
        result = "failed"
    print(f"{name}: {result}", file=sys.stderr, flush=True)
    return result


def _line(row: Row, columns: list[str], times: dict[str, float | str], rate: float) -> list[str]:
    ours = times[OURS]
    if isinstance(ours, str):
        cells, ours = [row.label, ours, "", ""], float("nan")
    else:
        flops = f"{row.num_flops / ours / 1e6:.0f}" if row.num_flops else ""
        cells = [row.label, f"{ours:.1f}", flops, f"{row.num_bytes / ours / rate:.0%}" if row.num_bytes else ""]
    others = (times.get(column, "") for column in columns)
    return cells + [cell if isinstance(cell, str) else f"{cell:.1f} ({ours / cell:.2f}x)" for cell in others]


def report(tables: list[Table]) -> None:
    """Prints Markdown. A fault on the GPU fails all that follows it, so our cells go first, then each peer's."""
    torch.manual_seed(0)
    rate = measure_ceilings(DEVICE).copy_bytes_per_second / 1e6  # bytes a microsecond
    rows = {(table.title, row.label): row for table in tables for row in table.rows}
    times: dict[tuple[str, str], dict[str, float | str]] = {key: {} for key in rows}
    for column in dict.fromkeys(column for row in rows.values() for column in row.cases):
        for key, row in rows.items():
            if column in row.cases:
                times[key][column] = _measure(", ".join((*key, column)), row.cases[column])
    print(f"{torch.cuda.get_device_name()}; a copy moves {rate / 1e6:.2f} TB/s.")
    print("Microseconds a call, and in brackets finback's time over that one.")
    for table in tables:
        columns = list(dict.fromkeys(column for row in table.rows for column in row.cases if column != OURS))
        lines = [[table.title, OURS, "TFLOPS", "of copy rate", *columns]]
        lines += [_line(row, columns, times[table.title, row.label], rate) for row in table.rows]
        lines.insert(1, ["---"] * len(lines[0]))
        widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
        print("", *(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines), sep="\n")
    if any(cells[OURS] == "failed" for cells in times.values()):
        sys.exit(1)
