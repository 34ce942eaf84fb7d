"""Which images train and which validate."""

import numpy as np

from segtrain.config import DataConfig
from segtrain.data.catalog import NO_SPLIT, Catalog


def split_indices(catalog: Catalog, config: DataConfig) -> dict[str, np.ndarray]:
    """The images of each split: as the folder gives them, with validation split off if it gives none."""
    train = np.union1d(catalog.given_split("train"), np.flatnonzero(catalog.images["split"] == NO_SPLIT))
    val = catalog.given_split("val")
    if not len(val):
        val = _split_off(catalog, train, config.val_fraction, config.split_seed)
        train = np.setdiff1d(train, val)
    return {"train": train, "val": val, "test": catalog.given_split("test")}


def _split_off(catalog: Catalog, pool: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Identical images stay together, and each class in two or more distinct images is on both sides."""
    digests, group_of = np.unique(catalog.images["digest"][pool], return_inverse=True)
    if len(digests) < 2:
        return pool[:0]
    order = np.random.default_rng(seed).permutation(len(digests))
    groups = np.full(len(catalog.images), -1)
    groups[pool] = order[group_of]  # so that groups are numbered at random

    holds = np.zeros((len(digests), len(catalog.findings.class_names) + 1), bool)
    owner = groups[catalog.owners()]
    counted = (owner >= 0) & ~catalog.objects["crowd"]
    holds[owner[counted], catalog.objects["label"][counted]] = True
    in_train, chosen = holds.sum(0), np.zeros(len(digests), bool)

    def take(candidates: np.ndarray, wanted: int) -> None:
        """Move the first candidates that leave every class in training."""
        for group in candidates:
            if wanted <= 0:
                return
            if not chosen[group] and (in_train[holds[group]] > 1).all():
                chosen[group] = True
                in_train[holds[group]] -= 1
                wanted -= 1

    for label in np.argsort(in_train, kind="stable"):  # the rarest first
        if not (holds[:, label] & chosen).any():
            take(np.flatnonzero(holds[:, label]), 1)
    take(np.arange(len(digests)), min(max(round(fraction * len(digests)), 1), len(digests) - 1) - int(chosen.sum()))
    if not chosen.any():
        chosen[0] = True
    return pool[chosen[groups[pool]]]
