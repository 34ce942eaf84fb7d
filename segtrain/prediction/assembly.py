"""One picture on its way through the network: its tiles are cut out, and what is found in them is put together."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from segtrain.model.network import Output
from segtrain.model.spec import ModelSpec
from segtrain.pictures.preprocess import resample
from segtrain.prediction import joining, tiling
from segtrain.prediction.class_maps import ClassMaps
from segtrain.prediction.pasting import Paster
from segtrain.structures import Instances


class Part(NamedTuple):
    """What one tile adds to its picture, in the picture's own pixels."""

    inner: Instances
    rim: Instances
    pieces: list[joining.Piece]


class Assembly:
    """Tiles may be cut and pasted in any order, and from several threads."""

    def __init__(self, picture: np.ndarray, spec: ModelSpec, tile_size: int | None) -> None:
        """`picture` is uint8 [H, W, C], as `Preprocess.prepare` gives it."""
        self.picture, self.spec, self.size = picture, spec, (picture.shape[0], picture.shape[1])
        scaled = spec.preprocess.resize.size(self.size)
        self.tiles = tiling.tiles(scaled, tile_size, spec.tile_overlap)
        self.paster = Paster(spec, self.size, scaled)
        self.class_maps = ClassMaps(spec.pixel_labels, scaled)

    def cut(self, tile: tiling.Tile) -> np.ndarray:
        """uint8 [h, w, C], at the network's scale."""
        x0, y0, x1, y1 = tile.window
        return resample(self.picture, (y1 - y0, x1 - x0), self._in_original(tile))

    def pasted(self, tile: tiling.Tile, output: Output) -> Part:
        self.class_maps.add(output.class_maps, tile)
        found = tiling.in_picture(output.found, tile)
        paste = partial(self.paster, bases=output.bases, window=tile.window)
        is_cut = np.isin(found.labels, self.spec.joined_labels)
        inner, rim = tiling.claimed(found[~is_cut], tile)

        cut, (left, top, right, bottom) = found[is_cut], map(int, self._in_original(tile))
        pieces = [
            joining.Piece(mask, int(label), float(score), (left, top, right, bottom), bool(in_core))
            for mask, label, score, in_core in zip(paste(cut).masks, cut.labels, cut.scores, tiling.in_core(cut, tile))
        ]
        return Part(paste(inner), paste(rim), pieces)

    def objects(self, parts: Sequence[Part]) -> Instances:
        """Once every tile has been pasted."""
        whole = tiling.joined([(part.inner, part.rim) for part in parts])
        long = joining.joined([piece for part in parts for piece in part.pieces])
        return Instances.joined([whole, long, self.class_maps.objects(self.size)])

    def _in_original(self, tile: tiling.Tile) -> tuple[float, float, float, float]:
        left, top, right, bottom = self.paster.clipped(self.paster.to_original(np.array(tile.window))).tolist()
        return left, top, right, bottom
