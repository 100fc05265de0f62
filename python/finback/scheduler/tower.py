"""Plans an attention group's work in the image tower, which takes about as long for one image as a whole step may.

While streams wait for each step, an image goes through the tower a few layers a step, ahead of the chunk that needs it.
Otherwise that chunk's step runs the tower whole.
"""

from collections.abc import Iterable, Iterator

from finback.config.vision import CACHED_IMAGES, ImageCache, Size, VisionConfig
from finback.messages.plans import TowerLayers
from finback.messages.requests import Image
from finback.scheduler.scheduled_batch import ScheduledBatch


class TowerQueue:
    """It follows what the ranks have cached. If it is wrong, as after a weight update, that costs time and no more.

    Work is counted in images of the largest size.
    """

    def __init__(self, vision: VisionConfig) -> None:
        self._vision = vision
        self._encoded: ImageCache[None] = ImageCache(vision)
        self._begun, self._num_layers_done = b"", 0  # the digest of the image that is in the tower

    def due(self, upcoming: Iterable[Image]) -> Iterator[Image]:
        """Those of the first images that are not encoded. They are few enough to stay cached until their turn."""
        room, seen = CACHED_IMAGES // 2 * self._vision.max_image_tokens, set()
        for image in upcoming:
            if image.digest not in seen:
                seen.add(image.digest)
                if (room := room - (image.stop - image.start)) < 0:
                    return
                if image.digest not in self._encoded:
                    yield image

    def work_left(self, image: Image) -> float:
        return self._layer_work(image) * (self._vision.num_hidden_layers - self._layers_done(image))

    def schedule_ahead(self, scheduled: ScheduledBatch, images: list[Image], allowance: float) -> None:
        """Adds about so much work on the images, in order, and one layer at the least."""
        num_layers = self._vision.num_hidden_layers
        for image in images:
            done, layer_work = self._layers_done(image), self._layer_work(image)
            count = min(round((allowance - scheduled.tower_work) / layer_work), num_layers - done)
            if count <= 0 and scheduled.tower_layers:
                return
            stop = done + max(count, 1)
            scheduled.tower_layers += (TowerLayers(image, stop),)
            scheduled.tower_work += (stop - done) * layer_work
            self._begun, self._num_layers_done = image.digest, stop
            if stop < num_layers:
                return
            self._finish(image)

    def reach(self, images: Iterable[Image], start: int, stop: int) -> int:
        """How far a chunk gets with the images that are encoded."""
        lacking = (each for each in images if each.stop > start and each.digest not in self._encoded)
        return min(stop, next((max(image.start, start) for image in lacking), stop))

    def note_chunks(self, scheduled: ScheduledBatch) -> None:
        """The ranks encode what these need and lack."""
        for rows in scheduled.images:
            if rows.image.digest in self._encoded:
                self._encoded.use(rows.image.digest)
            else:
                scheduled.tower_work += self.work_left(rows.image)
                self._finish(rows.image)

    def _finish(self, image: Image) -> None:
        self._encoded.add(image.digest, image.stop - image.start, None)
        self._begun = b""

    def _layers_done(self, image: Image) -> int:
        return self._num_layers_done if image.digest == self._begun else 0

    def _layer_work(self, image: Image) -> float:
        vision = self._vision
        whole = vision.num_hidden_layers * vision.layer_flop(vision.largest_canvas)
        return vision.layer_flop(Size(image.width, image.height)) / whole
