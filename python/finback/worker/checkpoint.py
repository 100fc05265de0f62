"""Gives a model its tensors from a checkpoint, once it has checked each, and that none is left out by accident."""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from finback.config import Config
from finback.config.model import read_model_config
from finback.config.weight_formats import lacking
from finback.errors import StartupError
from finback.models.skipped import unexpected_filter
from finback.models.weights import FIXED_DTYPES, Item, Part, Result, Stored, Weights, part_shape
from finback.parallel.groups import ALONE, Group
from finback.worker.dummy import DummyWeights
from finback.worker.shards import Entry, open_shards
from finback.worker.sharing import SharedReads
from finback.worker.streaming import Source, make_threads, pieces_of, stream
from finback_kernels.matrices import byte_scales, fold_scales, split_scales

logger = logging.getLogger(__name__)

# All ranks read a matrix at the same point of the load, which is not so of a bias. A small one is not worth a round.
MIN_SHARED_BYTES = 2**14
_FLOAT_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


@contextmanager
def open_weights(config: Config, node: Group = ALONE.node, *, quiet: bool = False) -> Iterator[Weights]:
    """The weights that `config` asks for, to load one rank's whole model from. Tensors outlive the context.

    The ranks of `node` load in step, and read once what several of them want.
    """
    if config.load_format == "dummy":
        yield DummyWeights(config.random_seed)
        return
    quiet = quiet or config.log_level.lower() not in ("debug", "info")
    with open_checkpoint(Path(config.model.folder), node, quiet=quiet) as checkpoint:
        yield checkpoint


def _is_cut_down(config: Config) -> bool:
    """Whether an override may leave tensors out on purpose. A longer context, or a key that is dropped, does not."""
    stored = read_model_config(Path(config.model.folder), {}).settings
    changed = [key for key, value in config.model.settings.items() if value not in (None, stored.get(key))]
    return any("rope" not in key and "position" not in key for key in changed)


@contextmanager
def open_checkpoint(folder: Path, node: Group = ALONE.node, *, quiet: bool = True) -> Iterator["Checkpoint"]:
    with ExitStack() as stack:
        checkpoint = Checkpoint(folder, node, stack, quiet)
        yield checkpoint
        checkpoint.finish()


class Checkpoint(Weights):
    def __init__(self, folder: Path, node: Group, stack: ExitStack, quiet: bool) -> None:
        self.entries = open_shards(folder, stack)
        super().__init__(self.entries)
        self.num_bytes_loaded = 0  # this rank's share
        self.num_bytes_read = 0  # from the files, by this rank
        self._folder, self._node, self._quiet = folder, node, quiet
        self._is_mapping = False
        self._lock = threading.Lock()
        self._total_bytes = sum(entry.num_bytes for entry in self.entries.values())
        self._bar = tqdm(desc="Loading weights", total=self._total_bytes, unit="B", unit_scale=True, disable=quiet)
        stack.callback(self._bar.close)
        # A thread that loads a tensor waits for its pieces, so the two kinds cannot share a pool.
        self._piece_threads, self._tensor_threads = (stack.enter_context(make_threads()) for _ in range(2))
        self._shared = SharedReads(self.entries, node, self._piece_threads)

    def type_of(self, name: str) -> str | None:
        return entry.dtype if (entry := self.entries.get(name)) else None

    def fold(self, scales: list[tuple[Part, Part]]) -> bool:
        def folds(parts: tuple[Part, Part]) -> bool:
            return fold_scales(*map(self._peek, parts)) is not None

        return folds(scales[0]) and all(list(self._tensor_threads.map(folds, scales[1:])))

    def fit_tiles(self, scales: list[Part]) -> bool:
        return self._all_convert(scales, split_scales)

    def fit_bytes(self, scales: list[Part]) -> bool:
        return self._all_convert(scales, byte_scales)

    def _all_convert(self, scales: list[Part], convert: Callable[[Tensor], object]) -> bool:
        def fits(part: Part) -> bool:
            return convert(self._peek(part).float()) is not None

        return all(list(self._tensor_threads.map(fits, scales)))

    def check(self, config: Config, parts: list[Part], pp_rank: int = 0) -> None:
        for part in parts:
            self._checked(part.name, part.shape, part.stored)
        if names := sorted(filter(unexpected_filter(config, {part.name for part in parts}, pp_rank), self.entries)):
            listed = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")
            problem = f"{self._folder} holds tensors that {config.model.architecture} does not use: {listed}"
            if not _is_cut_down(config):
                raise StartupError(f"{problem}; check that config.json describes these weights")
            logger.warning("%s. They are left out, since --json-model-override-args changed the model", problem)

    def read(
        self,
        name: str,
        shape: tuple[int, ...],
        stored: Stored,
        device: torch.device,
        *,
        typical: float = 1.0,
        part: tuple[slice, ...] = (),
    ) -> Tensor:
        entry = self._checked(name, shape, stored)
        dtype = FIXED_DTYPES.get(stored) or _FLOAT_TYPES[entry.dtype]
        target = torch.empty(part_shape(shape, part), dtype=dtype, device=device)
        if not self._is_mapping and len(shape) > 1 and entry.num_bytes >= MIN_SHARED_BYTES:
            self._announce([(name, part)])
        self._fill(target, name, part)
        return target

    def read_into(self, target: Tensor, part: Part) -> None:
        self._checked(part.name, part.shape, part.stored)
        self._fill(target, part.name, part.span)

    def share(self, parts: list[Part]) -> None:
        self._announce([(part.name, part.span) for part in parts])

    def map(self, load: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Its reads come in another order on each rank, so they are not announced one by one."""
        self._is_mapping = True
        results = list(self._tensor_threads.map(load, items))
        self._is_mapping = False
        return results

    @property
    def node_bytes_read(self) -> int:
        return self._shared.node_bytes_read if self._node.size > 1 else self.num_bytes_read

    def finish(self) -> None:
        self._announce([])
        num_bytes = self.node_bytes_read
        self._shared.release()
        self._bar.n = self._bar.total = num_bytes  # the rest is skipped, or other nodes'
        self._bar.close()
        if not self._quiet:
            logger.info("This node read %.2f GB of the checkpoint's %.2f GB", num_bytes / 1e9, self._total_bytes / 1e9)

    def _peek(self, part: Part) -> Tensor:
        """Reads to the host, by this rank alone, what allocation must know of."""
        entry = self._checked(part.name, part.shape, part.stored)
        values = torch.empty(part.own_shape, dtype=FIXED_DTYPES.get(part.stored) or _FLOAT_TYPES[entry.dtype])
        stream(pieces_of(Source(entry.file, entry.offset), entry.shape, part.span, values), self._piece_threads)
        return values

    def _announce(self, reads: list[tuple[str, tuple[slice, ...]]]) -> None:
        if self._node.size > 1:
            self.num_bytes_read += self._shared.announce(reads, self.num_bytes_read)
            self._bar.update(min(self.node_bytes_read, self._total_bytes) - self._bar.n)

    def _fill(self, target: Tensor, name: str, part: tuple[slice, ...]) -> None:
        pieces = pieces_of(self._shared.source(name, part), self.entries[name].shape, part, target)
        count = stream(pieces, self._piece_threads)
        with self._lock:
            self.num_bytes_loaded += target.nbytes
            self.num_bytes_read += count
            if self._node.size == 1:
                self._bar.update(count)

    def _checked(self, name: str, shape: tuple[int, ...], stored: Stored) -> Entry:
        remedy = "check that config.json and any --json-model-override-args describe these weights"
        if (entry := self.entries.get(name)) is None:
            raise StartupError(f"tensor {name} is missing from {self._folder}; {remedy}, or download them again")
        if entry.dtype not in (types := stored.types):
            remedy = "use the checkpoint in its released format, not a converted or requantised copy"
            if stored is Stored.E2M1_PAIRS and entry.dtype != Stored.E4M3.value:
                remedy = lacking(f"{entry.dtype.replace('F8_', 'FP8 ')} routed experts")  # whatever config.json says
            raise StartupError(
                f"tensor {name} in {self._folder} has type {entry.dtype}, not {' or '.join(types)}; {remedy}"
            )
        if entry.shape != tuple(shape):
            raise StartupError(
                f"tensor {name} in {self._folder} has shape {list(entry.shape)}, not {list(shape)}; {remedy}"
            )
        return entry
