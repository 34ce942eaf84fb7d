import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps
from scenes import assert_reads, save, scenes, write

import segtrain
from segtrain.pictures import decoding

DEEP = {
    "png": lambda path, rgb: path.write_bytes(imagecodecs.png_encode(rgb.astype(np.uint16) * 8 + 100)),
    "grey.png": lambda path, rgb: save(path, rgb.sum(2, dtype=np.uint16)),
    "lzw.tif": lambda path, rgb: tifffile.imwrite(
        path, rgb.astype(np.uint16) * 8, photometric="rgb", compression="lzw"
    ),
    "planar.tif": lambda path, rgb: tifffile.imwrite(
        path, np.moveaxis(rgb, 2, 0).astype(np.int16) - 500, photometric="rgb", planarconfig="separate"
    ),
    "float.tif": lambda path, rgb: tifffile.imwrite(path, rgb.mean(2, dtype=np.float32) / 1e4),
    "cmyk.jpg": lambda path, rgb: Image.fromarray(rgb).convert("CMYK").save(path),
    "rgba.webp": lambda path, rgb: Image.fromarray(rgb).convert("RGBA").save(path),
    **dict.fromkeys(["gif", "bmp", "tiff"], save),
}


@pytest.mark.parametrize("ending", DEEP)
def test_every_kind_of_picture_shows_its_objects(tmp_path, ending):
    (tmp_path / "images").mkdir()
    for scene in scenes():
        DEEP[ending](tmp_path / "images" / f"{scene.name}.{ending.rpartition('.')[2]}", scene.image)
        save(tmp_path / "masks" / f"{scene.name}.png", scene.binary)
    dataset = segtrain.load_dataset(tmp_path)
    assert_reads(dataset, scenes())
    assert len(dataset[0][0].unique()) > 16  # 11-bit data cut to its high byte would keep 8 levels


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("ending", ["png", "tif"])
def test_orientation_is_pillows(tmp_path, orientation, ending):
    exif = Image.Exif()
    exif[274] = orientation
    save(tmp_path / f"a.{ending}", scenes()[0].image, exif=exif)
    with open(tmp_path / f"a.{ending}", "rb") as file:
        assert np.array_equal(
            decoding.decode(tmp_path / f"a.{ending}").values, ImageOps.exif_transpose(Image.open(file))
        )


@pytest.mark.parametrize("masks_upright", [True, False])
def test_masks_follow_exif_whichever_way_they_were_drawn(tmp_path, masks_upright):
    for scene, (orientation, turns) in zip(scenes(), [(6, 1), (3, 2), (8, 3)] * 2):
        exif = Image.Exif()
        exif[274] = orientation
        save(tmp_path / "images" / f"{scene.name}.jpg", np.rot90(scene.image, turns), exif=exif)
        save(tmp_path / "masks" / f"{scene.name}.png", np.rot90(scene.binary, 0 if masks_upright else turns))
    assert_reads(segtrain.load_dataset(tmp_path), scenes())


@pytest.mark.parametrize(
    ("shape", "options", "complaint"),
    [
        ((5, 72, 96), {"photometric": "minisblack"}, "several pages"),
        ((2, 5, 72, 96), {"imagej": True, "metadata": {"axes": "ZCYX"}}, "a z stack"),
        ((3, 72, 96), {"ome": True, "metadata": {"axes": "TYX"}}, "a time series"),
        ((17, 72, 96), {"imagej": True, "metadata": {"axes": "CYX"}}, "17 channels"),
    ],
)
def test_stacks_are_refused(tmp_path, shape, options, complaint):
    tifffile.imwrite(tmp_path / "stack.tif", np.ones(shape, np.uint8), **options)
    with pytest.raises(segtrain.SegtrainError, match=f"stack.tif.*{complaint}"):
        decoding.decode(tmp_path / "stack.tif")


def test_too_many_pixels_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_PIXELS", 7000)
    with pytest.raises(segtrain.SegtrainError, match=r"shot2.png: has more than .* pixels"):
        segtrain.load_dataset(write(tmp_path, scenes()))
