"""The pipeline round the network: batches, order, faults and how far it reads ahead."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from stand_ins import bright_pieces, stand_in

from segtrain.model.spec import Limits, ModelSpec
from segtrain.pictures.preprocess import Preprocess
from segtrain.prediction import detector as detector_module
from segtrain.prediction.detector import Detector, Inference
from segtrain.runtime.stopping import StopRequest
from segtrain.runtime.threads import ignoring_warnings

SPEC = ModelSpec(["crack", "spot"], preprocess=Preprocess(), tile_overlap=64)


def spotted(number):
    """It has `number` % 5 spots, and every seventh needs tiles."""
    picture = np.zeros((300, 260, 3) if number % 7 == 6 else (60 + number % 3 * 20, 90, 3), np.uint8)
    for spot in range(number % 5):
        picture[10 + number % 9 :][:12, 5 + 20 * spot :][:, :12, 2] = 255
    return picture


def detector(pixels_at_once, batches, flip=False):
    network = stand_in(SPEC, bright_pieces)
    detect = network.detect
    network.detect = lambda batch, limits: batches.append(batch) or detect(batch, limits)
    made = Detector(network, Inference(Limits(), tile_size=192, flip=flip))
    made.pixels_at_once = pixels_at_once
    return made


def masks(number, picture, found):
    return number, found.instances.full_masks(picture.shape[:2]).sum(0)


@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize("pixels_at_once", [0, 50_000, 2**23])
def test_each_picture_gets_its_own_objects_in_order_whatever_the_batches(pixels_at_once, flip):
    batches = []
    results = list(detector(pixels_at_once, batches, flip).each(range(40), spotted, masks))
    assert [number for number, _ in results] == list(range(40))
    for number, found in results:
        np.testing.assert_array_equal(found, spotted(number)[..., 2] > 0)
    largest = max(map(len, batches)) // (1 + flip)
    assert largest == 1 if not pixels_at_once else largest > 1
    for batch in batches:  # No image is padded further than it would be alone.
        assert (batch.images.shape[1:3] - batch.sizes.numpy() < 32).all()


def test_large_pictures_are_not_all_held_at_once_even_after_a_small_one(monkeypatch):
    monkeypatch.setattr(detector_module, "BYTES_AHEAD", spotted(0).nbytes)
    made, read = detector(2**23, []), []
    made.threads = 2

    def picture(number):
        read.append(number)
        return spotted(0) if number else spotted(0)[:4, :4]

    for number, _ in made.each(range(100), picture, masks):
        assert len(read) - number < 16


def test_pictures_may_be_passed_over_and_a_fault_ends_all_threads():
    def read(number):
        if number == 9:
            raise KeyError(number)
        return spotted(number) if number % 2 else None

    threads = threading.active_count()
    assert [number for number, _ in detector(0, []).each(range(8), read, masks)] == [1, 3, 5, 7]
    with pytest.raises(KeyError):
        list(detector(0, []).each(range(20), read, masks))
    assert threading.active_count() == threads


def test_a_stop_gives_no_picture_that_lacks_a_tile():
    stop, batches = StopRequest(), []
    made = detector(0, batches)
    detect = made.network.detect

    def stopping(batch, limits):
        stop.signal_number = int(len(batches) == 7)  # in the second tile of picture 6
        return detect(batch, limits)

    made.network.detect = stopping
    assert [number for number, _ in made.each(range(20), spotted, masks, stop)] == list(range(6))


def test_threads_that_ignore_warnings_leave_the_filters_as_they_were():
    before, (first_in, second_in, first_out) = list(warnings.filters), (threading.Event() for _ in range(3))

    def first():
        with ignoring_warnings():
            first_in.set()
            second_in.wait()
        first_out.set()

    def second():
        first_in.wait()
        with ignoring_warnings():
            second_in.set()
            first_out.wait()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda job: job(), (first, second)))
    assert warnings.filters == before
