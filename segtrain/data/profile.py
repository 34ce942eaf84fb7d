"""What a data set is like, as numbers: all that planning may know of it."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from segtrain.data.dataset import Images
from segtrain.structures import Resize


@dataclass(frozen=True)
class Profile:
    """I images and N objects, crowds aside. Sizes are height and width, in original pixels."""

    class_names: list[str]
    image_sizes: np.ndarray  # [I, 2]
    object_sizes: np.ndarray  # [N, 2]
    labels: np.ndarray  # [N]
    owners: np.ndarray  # [N], the image of each object

    @classmethod
    def of(cls, images: Images) -> "Profile":
        rows, owners = images.objects()
        chosen, objects = images.catalog.images[images.indices], images.catalog.objects[rows]
        sizes = (objects["box"][:, 2:] - objects["box"][:, :2])[:, ::-1].astype(np.int64)
        image_sizes = np.stack((chosen["height"], chosen["width"]), 1).astype(np.int64)
        return cls(images.class_names, image_sizes, sizes, objects["label"], owners)

    def thinned(self, objects: int) -> "Profile":
        """With at most about that many of the objects."""
        step = len(self.labels) // objects + 1
        return replace(
            self, object_sizes=self.object_sizes[::step], labels=self.labels[::step], owners=self.owners[::step]
        )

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
