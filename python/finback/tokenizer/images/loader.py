"""Turns a request's sources into canvases, off the event loop and a few at a time."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import NamedTuple, TypeVar

from finback.config import Config
from finback.config.vision import Size, VisionConfig
from finback.errors import ContextOverflowError, RequestError
from finback.tokenizer import limits
from finback.tokenizer.fields import in_batch
from finback.tokenizer.images.canvas import Canvas, ImageError, ImageFile, draw, measure
from finback.tokenizer.images.sources import FIELD, Source, is_remote, label, read_local
from finback.tokenizer.reservation import Reservation

Result = TypeVar("Result")

NUM_THREADS = 4  # which bounds the memory of decoding
NUM_LOOK_UP_THREADS = 32  # a look-up of a host's name cannot be cancelled, and may hold one for many seconds
AT_ONCE = 4  # of one request's images, so that those of the next do not wait behind them all
OFFLINE_AT_ONCE = 16  # requests of `Engine` or a batch, whose downloads would otherwise time each other out
MAX_IMAGES = 600  # of a prompt, unless --limit-mm-data-per-request says otherwise


class _Place(NamedTuple):
    """Where a source is first used."""

    source: Source
    number: int
    batch_index: int | None

    @contextmanager
    def blamed(self) -> Iterator[None]:
        with in_batch(self.batch_index):
            try:
                yield
            except ImageError as error:
                raise RequestError(FIELD, f"image {self.number}{label(self.source)} {error}") from None


def need_vision(config: Config, field: str) -> VisionConfig:
    if config.vision is not None:
        return config.vision
    if config.language_model_only:
        raise RequestError(field, "image content is refused, since the server was started with --language-model-only")
    raise RequestError(field, "finback does not support image content with this model, which has no image tower")


class ImageLoader:
    """It belongs to the event loop."""

    def __init__(self, config: Config, max_request_tokens: int) -> None:
        self._config = config
        self._max_request_tokens = max_request_tokens
        self._threads = ThreadPoolExecutor(NUM_THREADS, "images")
        self._look_ups = ThreadPoolExecutor(NUM_LOOK_UP_THREADS, "look-ups")
        self._offline = asyncio.Semaphore(OFFLINE_AT_ONCE)

    async def load(
        self, prompts: Sequence[Sequence[Source]], quota: limits.Quota, reservation: Reservation | None, is_batch: bool
    ) -> list[list[Canvas]]:
        """Each prompt's canvases. A request whose `quota` has no limits is `Engine`'s, and may name any file.

        The reservation is charged only while this runs. Requests that have none take turns.
        """
        need_vision(self._config, FIELD)
        self._check_counts(prompts, quota, is_batch)
        num_held = 0

        def charge(num_bytes: int) -> None:
            nonlocal num_held
            quota.charge(limits.IMAGE_BYTES, FIELD, num_bytes)
            if reservation:
                reservation.take(limits.SERVER_IMAGE_BYTES, num_bytes)
                num_held += num_bytes

        try:
            async with nullcontext() if reservation else self._offline:
                return await self._load(prompts, quota, charge, is_batch=is_batch)
        finally:
            if reservation:
                reservation.give_back(limits.SERVER_IMAGE_BYTES, num_held)

    async def _load(
        self, prompts: Sequence[Sequence[Source]], quota: limits.Quota, charge: Callable[[int], None], *, is_batch: bool
    ) -> list[list[Canvas]]:
        """Nothing is decoded until all the headers have passed."""
        vision = need_vision(self._config, FIELD)

        async def read(place: _Place) -> tuple[ImageFile, Size]:
            """With the smaller of the canvases that its orientation may give it."""
            file = await self._read(place.source, charge, is_trusted=not quota.is_limited)
            size = await self._run(measure, file)
            return file, min(map(vision.canvas_for, (size, Size(*reversed(size)))), key=vision.num_tokens)

        places: dict[object, _Place] = {}
        for index, sources in enumerate(prompts):
            for number, source in enumerate(sources, 1):
                places.setdefault(_identity(source), _Place(source, number, index if is_batch else None))
        files = await _for_each(places, read)
        for index, sources in enumerate(prompts):
            with in_batch(index if is_batch else None):
                self._check_length(sum(vision.num_tokens(files[_identity(source)][1]) for source in sources))
        num_pixel_bytes = sum(3 * size.width * size.height for _, size in files.values())
        charge(num_pixel_bytes)
        quota.foresee(limits.PIXEL_BYTES, num_pixel_bytes)
        canvases = await _for_each(places, lambda place: self._run(draw, files[_identity(place.source)][0], vision))
        return [[canvases[_identity(source)] for source in sources] for sources in prompts]

    def _check_counts(self, prompts: Sequence[Sequence[Source]], quota: limits.Quota, is_batch: bool) -> None:
        limit = (self._config.limit_mm_data_per_request or {}).get("image", MAX_IMAGES)
        for index, sources in enumerate(prompts):
            with in_batch(index if is_batch else None):
                if len(sources) > limit:
                    problem = f"has {len(sources)} images, and a prompt may have {limit}"
                    raise RequestError(FIELD, f"{problem}; see --limit-mm-data-per-request")
        quota.check(limits.IMAGES, FIELD, sum(map(len, prompts)))

    def _check_length(self, num_image_tokens: int) -> None:
        if num_image_tokens > self._max_request_tokens and not self._config.allow_auto_truncate:
            raise ContextOverflowError(FIELD, num_image_tokens, 0, self._max_request_tokens - 1)

    async def _read(self, source: Source, charge: Callable[[int], None], *, is_trusted: bool) -> ImageFile:
        if isinstance(source, str) and is_remote(source):
            from finback.tokenizer.images.download import download  # aiohttp would slow every start

            return await download(source, self._config, charge, self._look_ups)
        file = await self._run(partial(read_local, is_trusted=is_trusted), source, self._config)
        charge(len(file) if isinstance(file, bytes) else 0)
        return file

    async def _run(self, work: Callable[..., Result], *arguments: object) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work, *arguments)


def _identity(source: Source) -> object:
    """Within one request, a source that is given twice is read once."""
    return source if isinstance(source, str | bytes) else id(source)


async def _for_each(places: dict[object, _Place], work: Callable[[_Place], Awaitable[Result]]) -> dict[object, Result]:
    """The first failure ends the rest."""
    results, remaining = {}, iter(places.items())

    async def take_turns() -> None:
        for key, place in remaining:
            with place.blamed():
                results[key] = await work(place)

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(AT_ONCE):
                group.create_task(take_turns())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return results
