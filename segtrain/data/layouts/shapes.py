"""What the layouts that hold polygons share."""

from collections.abc import Iterator
from contextlib import contextmanager

from segtrain.data.tree import Tree, folder_role, parts
from segtrain.errors import BadFile


class BoxesOnly(BadFile):
    def __init__(self, path: object, where: str = "") -> None:
        reason = f"has boxes only{where}, and Mask R-CNN learns from outlines. Export the labels as polygons or masks."
        super().__init__(path, reason)


@contextmanager
def well_formed(path: str, what: str) -> Iterator[None]:
    """Turn the errors of picking through a malformed file into one that names it."""
    try:
        yield
    except (AttributeError, IndexError, KeyError, OverflowError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise BadFile(path, f"{what} is malformed ({cause}). Correct it, or export the labels again.") from None


def pictures_beside(tree: Tree, labels: list[str]) -> list[str]:
    """The tree's pictures, less those in folders of masks; unless those are most, with label files beside them."""
    beside, masks = set(map(parts, labels)), [name for name in tree.pictures if folder_role(parts(name)[0]) == "mask"]
    if 2 * len(masks) > len(tree.pictures) and any(parts(name) in beside for name in masks):
        return tree.pictures
    return [name for name in tree.pictures if folder_role(parts(name)[0]) != "mask"] or tree.pictures
