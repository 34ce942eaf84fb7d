"""From 8-bit pictures to their objects at the original size. Validation, evaluate and predict all come here.

The caller's thread runs the network, on batches. Other threads read and cut what is to come, and paste what has been.
"""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from segtrain.batch import SIZE_MULTIPLE, Batch, Sample
from segtrain.model.network import Network, Output
from segtrain.model.spec import LOWEST_SCORE, Limits
from segtrain.prediction import joining
from segtrain.prediction.assembly import Assembly, Part
from segtrain.prediction.duplicates import without_duplicates
from segtrain.prediction.mirroring import averaged_with_mirror
from segtrain.prediction.tiling import Tile
from segtrain.runtime.devices import cores_per_process
from segtrain.runtime.stopping import StopRequest
from segtrain.runtime.threads import LateStage, Stage, one_ahead, thread_pool
from segtrain.structures import Instances, Size, Threshold, round_up

MOST_IN_A_BATCH = 64
PIXELS_ON_CPU, MOST_PIXELS_ON_GPU = 2**18, 2**23  # of a batch
GPU_BYTES_PER_PIXEL = 4000  # several times what a pass takes, since a GPU may be shared with training
MOST_THREADS = 8
BYTES_AHEAD = 2**28  # of pictures, in each stage of the pipeline

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Inference:
    """How a network is run."""

    limits: Limits
    tile_size: int | None = None
    flip: bool = False
    suppress_duplicates: bool = False
    threshold: Threshold | None = None  # if it is more than `limits.min_score`


class Found(NamedTuple):
    instances: Instances
    hit_limit: bool  # there may be more objects than these


class View(NamedTuple):
    """One tile of one picture."""

    item: Any  # the caller's
    assembly: Assembly
    tile: Tile

    @property
    def padded_size(self) -> Size:
        x0, y0, x1, y1 = self.tile.window
        return round_up(y1 - y0, SIZE_MULTIPLE), round_up(x1 - x0, SIZE_MULTIPLE)


Window = list[tuple[View, np.ndarray]]


class Seen(NamedTuple):
    view: View
    output: Output
    hit_limit: bool


class Detector:
    def __init__(self, network: Network, inference: Inference) -> None:
        self.network, self.spec, self.inference = network, network.spec, inference
        self.pixels_at_once = _pixels_at_once(network.device) // (2 if inference.flip else 1)
        self.threads = min(cores_per_process(), MOST_THREADS)

    def __call__(self, picture: np.ndarray) -> Found:
        """`picture` is uint8 [H, W, C], as `Preprocess.prepare` gives it."""
        (found,) = self.each([picture], lambda item: item, lambda _item, _picture, found: found)
        return found

    def each(
        self,
        items: Iterable[Item],
        read: Callable[[Item], np.ndarray | None],
        finish: Callable[[Item, np.ndarray, Found], Result],
        stop: StopRequest | None = None,
    ) -> Generator[Result, None, None]:
        """What `finish` makes of each item, its picture and its objects, in order. Both functions run in threads.

        An item is passed over if `read` gives no picture. After a `stop`, only pictures that are through the network
        are finished.
        """

        def finished(view: View, parts: list[Part], hit_limit: bool) -> Result:
            found = Found(self._kept(view.assembly.objects(parts), view.assembly.size), hit_limit)
            return finish(view.item, view.assembly.picture, found)

        # The feeder waits on the helpers, so they are ended first.
        with thread_pool(1) as feeder, thread_pool(self.threads) as helpers:
            windows = one_ahead(self._windows(self._images(items, read, helpers)), feeder)
            late = LateStage(helpers)
            parts = late.map(_pasted, self._through_network(windows, late, stop or StopRequest()))
            yield from late.map(lambda whole: finished(*whole), _by_picture(parts))

    def _kept(self, objects: Instances, size: Size) -> Instances:
        """Duplicates go before the classes' own thresholds apply, as they do when the model is scored."""
        inference = self.inference
        objects = objects[objects.scores > inference.limits.min_score]
        if inference.suppress_duplicates:
            objects = without_duplicates(objects, size)
        if inference.threshold:
            objects = objects[objects.passes(inference.threshold.of(self.spec.class_names))]
        return objects

    def _images(
        self, items: Iterable[Item], read: Callable[[Item], np.ndarray | None], helpers: ThreadPoolExecutor
    ) -> Iterator[tuple[View, np.ndarray]]:
        """Each tile and its pixels. Each thread reads a picture, if memory holds that many of the largest yet."""
        early = Stage(helpers)

        def views() -> Iterator[View]:
            largest = 1
            for item, picture in early.map(lambda item: (item, read(item)), items):
                if picture is not None:
                    largest = max(largest, picture.nbytes)
                    early.depth = max(min(self.threads, BYTES_AHEAD // largest), 1)
                    assembly = Assembly(picture, self.spec, self.inference.tile_size)
                    yield from (View(item, assembly, tile) for tile in assembly.tiles)

        return early.map(lambda view: (view, view.assembly.cut(view.tile)), views())

    def _through_network(self, windows: Iterable[Window], late: Stage, stop: StopRequest) -> Iterator[Seen]:
        """Padding would move the results, so only images of one padded size share a batch."""
        for window in windows:
            if stop.signal_number:
                return
            alike = defaultdict(list)
            for position, (view, _) in enumerate(window):
                alike[view.padded_size, self._limits(view)].append(position)
            seen = {}
            for (_, limits), positions in alike.items():
                for position, result in zip(positions, self._one_pass([window[i][1] for i in positions], limits)):
                    seen[position] = Seen(window[position][0], *result)
            late.depth = len(window)  # so that these are pasted while the next are in the network
            yield from (seen.pop(position) for position in range(len(window)))

    def _windows(self, images: Iterable[tuple[View, np.ndarray]]) -> Iterator[Window]:
        """Runs of images that would fit into one batch, and whose pictures fit into memory together."""
        window: Window = []
        pixels = held = 0
        for view, image in images:
            area = _area(view.padded_size)
            if window and pixels + area > self.pixels_at_once:
                yield window
                window, pixels, held = [], 0, 0
            window.append((view, image))
            pixels += area
            held += view.assembly.picture.nbytes // len(view.assembly.tiles)
            if pixels + area > self.pixels_at_once or held > BYTES_AHEAD or len(window) == MOST_IN_A_BATCH:
                yield window
                window, pixels, held = [], 0, 0
        if window:
            yield window

    def _limits(self, view: View) -> Limits:
        limits = self.inference.limits.on(_area(view.padded_size))
        if self.spec.joined_labels and len(view.assembly.tiles) > 1:  # Weak pieces may join strong ones.
            return replace(limits, min_score=min(limits.min_score, joining.LEAST_SCORE))
        return limits

    def _one_pass(self, images: list[np.ndarray], limits: Limits) -> list[tuple[Output, bool]]:
        """Each image's output, and whether the limit on detections may have cost it an object."""
        mirrored, seen_limits = [], limits
        if self.inference.flip:  # A weak score in one view may still average to a good one.
            mirrored = [image[:, ::-1] for image in images]
            seen_limits = replace(limits, min_score=min(limits.min_score, LOWEST_SCORE))
        outputs = self.network.detect(Batch.of([Sample.unlabelled(image) for image in images + mirrored]), seen_limits)

        results = []
        for i, output in enumerate(outputs[: len(images)]):
            is_full = len(output.found) >= limits.detections
            if mirrored:
                output = averaged_with_mirror(output, outputs[len(images) + i])
            found = output.found[output.found.scores > limits.min_score][: limits.detections]
            results.append((output._replace(found=found), len(found) >= limits.detections if mirrored else is_full))
        return results


def _pasted(seen: Seen) -> tuple[View, Part, bool]:
    return seen.view, seen.view.assembly.pasted(seen.view.tile, seen.output), seen.hit_limit


def _by_picture(pasted: Iterable[tuple[View, Part, bool]]) -> Iterator[tuple[View, list[Part], bool]]:
    parts, any_hit_limit = [], False
    for view, part, hit_limit in pasted:
        parts.append(part)
        any_hit_limit |= hit_limit
        if len(parts) == len(view.assembly.tiles):
            yield view, parts, any_hit_limit
            parts, any_hit_limit = [], False


def _pixels_at_once(device: torch.device) -> int:
    if device.type != "cuda":
        return PIXELS_ON_CPU
    return min(torch.cuda.get_device_properties(device).total_memory // GPU_BYTES_PER_PIXEL, MOST_PIXELS_ON_GPU)


def _area(size: Size) -> int:
    return size[0] * size[1]
