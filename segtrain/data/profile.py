"""What a data set is like, as numbers: all that planning may know of it."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from segtrain.data.dataset import Images
from segtrain.structures import Resize


class ClassShape(NamedTuple):
    """What some of a class's masks are like."""

    ceiling: float  # the mean IoU that a perfect mask head would reach on stock's grid, given the exact boxes
    area_ceiling: float  # the same with each object weighted by its area, so that crumbs do not outvote a tree
    thin: bool  # By that, the grid cannot show the class.
    separate: bool  # It is thin, and its objects are the connected parts of its pixels: whole, and not touching.


@dataclass(frozen=True)
class Profile:
    """I images and N objects, crowds aside. Sizes are height and width, in original pixels."""

    class_names: list[str]
    image_sizes: np.ndarray  # [I, 2]
    object_sizes: np.ndarray  # [N, 2]
    labels: np.ndarray  # [N]
    owners: np.ndarray  # [N], the image of each object
    thickness: np.ndarray  # [N]
    shapes: dict[int, ClassShape] = field(default_factory=dict)  # by label, where they have been measured

    @classmethod
    def of(cls, images: Images) -> "Profile":
        rows, owners = images.objects()
        chosen, objects = images.catalog.images[images.indices], images.catalog.objects[rows]
        sizes = (objects["box"][:, 2:] - objects["box"][:, :2])[:, ::-1].astype(np.int64)
        image_sizes = np.stack((chosen["height"], chosen["width"]), 1).astype(np.int64)
        return cls(images.class_names, image_sizes, sizes, objects["label"], owners, images.catalog.thickness[rows])

    def only(self, chosen: np.ndarray | slice) -> "Profile":
        """With some of the objects."""
        return replace(
            self,
            object_sizes=self.object_sizes[chosen],
            labels=self.labels[chosen],
            owners=self.owners[chosen],
            thickness=self.thickness[chosen],
        )

    def thinned(self, objects: int) -> "Profile":
        """With at most about that many of the objects, and at least one of each class."""
        chosen = np.arange(len(self.labels)) % (len(self.labels) // objects + 1) == 0
        chosen[np.unique(self.labels, return_index=True)[1]] = True
        return self.only(chosen)

    def cut(self, labels: tuple[int, ...], resize: Resize, crop: int | None) -> "Profile":
        """With the objects of these classes no larger than a crop leaves them."""
        if not crop or not labels:
            return self
        most = np.where(np.isin(self.labels, labels), crop / self.factors(resize)[self.owners], np.inf)
        return replace(self, object_sizes=np.minimum(self.object_sizes, most[:, None]))

    def pixels(self, resize: Resize, crop: int | None) -> tuple[np.ndarray, np.ndarray]:
        """[I] each: the pixels of each resized image, and of one training sample of it."""
        sizes = self.image_sizes * self.factors(resize)[:, None]
        return sizes.prod(1), np.minimum(sizes, crop or np.inf).prod(1)

    def views(self, resize: Resize, crop: int | None) -> np.ndarray:
        """[I], how many samples cover each image's area."""
        return np.divide(*self.pixels(resize, crop))

    def reach(self, resize: Resize, quantile: float) -> float:
        """The longer side, once resized, that this share of the objects stay within."""
        return float(np.quantile(self.object_sizes.max(1) * self.factors(resize)[self.owners], quantile))

    @cached_property
    def by_class(self) -> dict[int, np.ndarray]:
        """The rows of each label's objects."""
        order = np.argsort(self.labels, kind="stable")
        labels, starts = np.unique(self.labels[order], return_index=True)
        return dict(zip(labels.tolist(), np.split(order, starts[1:])))

    def factors(self, resize: Resize) -> np.ndarray:
        """[I], how much each image is resized."""
        sizes, index = self._distinct_sizes
        return np.array([resize.factor(size) for size in sizes.tolist()])[index]

    @cached_property
    def _distinct_sizes(self) -> tuple[np.ndarray, np.ndarray]:
        """The different image sizes [S, 2], and which [I] each image has."""
        _, first, index = np.unique(self.image_sizes @ [2**32, 1], return_index=True, return_inverse=True)
        return self.image_sizes[first], index

    @cached_property
    def counts(self) -> np.ndarray:
        """[I], the objects in each image."""
        return np.bincount(self.owners, minlength=len(self.image_sizes))

    @property
    def object_sides(self) -> np.ndarray:
        """[N], the side of a square as large as each object's box."""
        return np.sqrt(self.object_sizes.prod(1))

    @property
    def class_objects(self) -> np.ndarray:
        """[classes], the objects of each."""
        return np.bincount(self.labels, minlength=len(self.class_names) + 1)[1:]

    @cached_property
    def class_images(self) -> np.ndarray:
        """[classes], the images that hold each."""
        slots = len(self.class_names) + 1
        return np.bincount(np.unique(self.owners * slots + self.labels) % slots, minlength=slots)[1:]
