"""Decoding of files, arrays and PIL images to upright 8-bit RGB."""

import csv
import io
import pickle
import struct
import subprocess
import sys
import zlib

import cv2
import numpy as np
import pytest
from data_writers import write_file, write_image
from PIL import ExifTags, Image, ImageOps

from common.errors import UserError
from common.images.decoding import find_images, inspect_image, read_image, read_image_size

RGB = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)
GRAY = RGB[..., 0]
EXIF_WITH_MALFORMED_TAG = (
    b"Exif\0\0II*\0"
    + struct.pack("<IH", 8, 2)  # The offset of the entries, and their count.
    + struct.pack("<HHII", ExifTags.Base.Orientation, 3, 1, 6)
    + struct.pack("<HHI4s", ExifTags.Base.XResolution, 2, 4, b"abc")  # ASCII, where a rational is required.
    + bytes(4)
)


def compute_mean_error(first, second):
    return np.abs(np.asarray(first, int) - np.asarray(second, int)).mean()


def test_reference_images_decode_to_their_rgb_equivalents(reference):
    directory = reference / "images"
    rgb, upright = Image.open(directory / "rgb.png"), Image.open(directory / "exif_1.jpg")
    rows = list(csv.DictReader((directory / "expected.tsv").read_text().splitlines(), delimiter="\t"))
    assert {row["file"] for row in rows} == {path.name for path in find_images(directory)}
    for row in rows:
        path = directory / row["file"]
        assert read_image_size(path) == (int(row["upright_height"]), int(row["upright_width"]))
        if row["decodes_fully"] == "no":
            for decode in (read_image, inspect_image):
                with pytest.raises(UserError, match=r"truncated\.jpg.*truncated or corrupt"):
                    decode(path)
            continue
        image = read_image(path)
        assert image.mode == "RGB" and image.size[::-1] == inspect_image(path).header[:2]
        name = row["file"]
        expected = upright if "exif" in name else rgb.convert("L").convert("RGB") if "grey" in name else rgb
        is_lossless = name in ("rgb.png", "rgba.png", "grey16.png", "grey16.tif", "grey_alpha.png")
        assert compute_mean_error(image, expected) <= (0 if is_lossless else 9), name


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_once(tmp_path, suffix, orientation):
    path, exif = tmp_path / f"a.{suffix}", Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(RGB).save(path, exif=exif)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(path.read_bytes())))
    assert read_image_size(path) == ((8, 6) if orientation >= 5 else (6, 8))
    for source in (path, str(path), path.read_bytes(), Image.open(path), lambda: path, read_image(path)):
        np.testing.assert_array_equal(read_image(source), expected)


def test_orientation_leaves_the_callers_image_unchanged(tmp_path):
    image = Image.open(write_image(tmp_path / "a.jpg", (8, 6), orientation=6))
    expected_info = dict(image.info)
    assert read_image(image).size == read_image(image).size == (6, 8)
    assert (image.size, image.info) == ((8, 6), expected_info)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        pytest.param({"exif": b"Exif\0\0not a TIFF header"}, (6, 8), id="corrupt_header"),
        pytest.param({"exif": EXIF_WITH_MALFORMED_TAG}, (8, 6), id="malformed_tag"),
        pytest.param({"xmp": b'<rdf:Description tiff:Orientation="6"/>'}, (6, 8), id="xmp_only"),
    ],
)
def test_header_and_pixels_agree_for_irregular_metadata(image_format, options, expected):
    Image.fromarray(RGB).save(file := io.BytesIO(), image_format, **options)
    assert read_image_size(file.getvalue()) == read_image(file.getvalue()).size[::-1] == expected


@pytest.mark.parametrize(
    ("min_size", "expected"), [((200, 100), (100, 200)), ((201, 100), (200, 400)), (None, (400, 800))]
)
def test_reduced_decoding_is_at_least_the_requested_upright_size(tmp_path, min_size, expected):
    assert read_image(write_image(tmp_path / "a.jpg", (800, 400), orientation=6), min_size=min_size).size == expected


@pytest.mark.parametrize(
    "array",
    [RGB, RGB / 255, RGB.astype(np.float32), RGB.astype(int), RGB.astype(np.uint16) * 257, np.dstack([RGB, GRAY])],
)
def test_color_array_of_any_dtype_decodes_to_rgb(array):
    np.testing.assert_array_equal(read_image(array), RGB)


@pytest.mark.parametrize("array", [GRAY, GRAY[..., None], np.asfortranarray(GRAY), GRAY / 255])
def test_grayscale_array_decodes_to_three_equal_channels(array):
    np.testing.assert_array_equal(read_image(array), np.dstack([GRAY] * 3))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (RGB.transpose(2, 0, 1), "channels last"),
        (RGB[None], "batch"),
        (RGB / 128 - 1, "not normalized"),
        (np.full((4, 4), np.nan), "nan"),
        (RGB[:0], "shape"),
        (RGB.astype(str), "uint8"),
        (None, "NoneType"),
        (b"", "empty"),
        (b"<html>", "known format"),
        ("no/such.jpg", "such.jpg.*missing"),
    ],
)
def test_invalid_source_raises_a_picklable_error_with_the_reason(source, message):
    with pytest.raises(UserError, match=message) as raised:
        read_image(source)
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "bmp", "gif"])
def test_inspect_image_rejects_truncation_and_accepts_trailing_bytes(tmp_path, suffix):
    data = write_image(tmp_path / f"a.{suffix}", (300, 300)).read_bytes()
    assert inspect_image(data + b"trailer").header[:2] == (300, 300)
    with pytest.raises(UserError, match="truncated"):
        inspect_image(data[: len(data) * 2 // 3])


@pytest.mark.filterwarnings("error")
def test_max_pixels_overrides_pillows_limit(tmp_path):
    def make_png(width, height):
        data = write_image(tmp_path / "a.png").read_bytes()
        header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
        return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]

    assert read_image_size(make_png(15_000, 14_000)) == (14_000, 15_000)
    with pytest.raises(UserError, match="210 megapixels"):
        read_image(make_png(15_000, 14_001))


@pytest.mark.filterwarnings("error")
def test_tiff_above_pillows_limit_is_decoded_and_the_limit_is_restored(tmp_path, monkeypatch):
    Image.new("1", (8000, 7000), 1).save(tmp_path / "a.tif", compression="group4")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10**6)
    assert inspect_image(tmp_path / "a.tif").header[:2] == (7000, 8000)
    assert Image.MAX_IMAGE_PIXELS == 10**6


def test_import_keeps_pillows_limit_and_loads_neither_jax_nor_tfds():
    code = (
        "import sys, PIL.Image; limit = PIL.Image.MAX_IMAGE_PIXELS; import common.cli.check, common.data.splits;"
        "assert PIL.Image.MAX_IMAGE_PIXELS == limit; assert not {'jax', 'tensorflow_datasets'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=__file__.rpartition("tests")[0])


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(("low", "high"), [(0, 4095), (29_000, 29_510)])
def test_sixteen_bit_files_keep_their_contrast(tmp_path, suffix, channels, low, high):
    expected = np.zeros((20, 30, 3), np.uint8)
    expected[5:15, 5:15], expected[5:15, 20:28] = 255, (51, 102, 204) if channels == 3 else 51
    pixels = np.rint(low + expected[..., :channels] / 255 * (high - low)).astype(np.uint16)
    pixels[18, 2], expected[18, 2] = 65535, 255  # A hot pixel.
    cv2.imwrite(path := tmp_path / f"a.{suffix}", pixels[..., ::-1])
    for source in (path, pixels):
        np.testing.assert_array_equal(read_image(source), expected)
        assert np.abs(np.asarray(read_image(source, sixteen_bit="divide")) - pixels / 257).max() < 1
    assert inspect_image(path).is_sixteen_bit


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_signed_and_float_tiffs_keep_their_contrast(tmp_path, dtype):
    pixels = np.full((20, 30), -20, dtype)
    pixels[5:15, 5:15] = 37
    Image.fromarray(pixels).save(tmp_path / "a.tif")
    np.testing.assert_array_equal(np.asarray(read_image(tmp_path / "a.tif"))[..., 0], (pixels > 0) * 255)


def test_find_images_sorts_and_skips_hidden_files_and_symlink_loops(tmp_path):
    for name in ("b/1.JPG", "a/1.png", "[x].jpg", ".hidden/1.jpg", "._1.jpg", "__MACOSX/1.jpg", "notes.txt"):
        write_file(tmp_path / name, "")
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    assert find_images(tmp_path) == [tmp_path / name for name in ("[x].jpg", "a/1.png", "b/1.JPG")]
