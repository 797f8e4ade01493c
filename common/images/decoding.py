"""Decodes any image source to upright 8-bit RGB, or raises an `ImageError` with the reason.

"Upright" means after the EXIF orientation is applied.
"""

import contextlib
import hashlib
import io
import os
import struct
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

from common.errors import UserError
from common.images.pixels import convert_to_uint8, stretch_contrast
from common.images.sources import LazyImageSource
from common.spec import SixteenBitRule, Size
from common.system.directories import list_files
from common.system.limits import MAX_PIXELS

_SUFFIXES = ".jpg .jpeg .jpe .jfif .mpo .png .webp .bmp .tif .tiff .gif .avif .jp2 .ppm .pgm .pbm .heic .heif"
IMAGE_SUFFIXES = tuple(_SUFFIXES.split())
DIGEST_SIZE = 9  # In bytes.
THUMBNAIL_SIDE = 16
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF", "JPEG2000", "PPM", "HEIF")
_PILLOW_ERRORS = (OSError, SyntaxError, ValueError, EOFError, IndexError, TypeError, struct.error)
_EXCEEDS_PIXEL_LIMIT = f"exceeds the limit of {MAX_PIXELS // 10**6} megapixels; downscale it or split it into tiles"


class ImageError(UserError):
    """The image `name` cannot be read."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(name, reason)
        self.name, self.reason = name, reason

    def __str__(self) -> str:
        return f"{self.name}: {self.reason}"


class ImageNotFoundError(ImageError):
    """The image's file does not exist."""


class ImageHeader(NamedTuple):
    """An image's upright size and its EXIF orientation: 1 is stored upright, and 5 to 8 with the axes swapped."""

    height: int
    width: int
    orientation: int


class ImageInfo(NamedTuple):
    """The result of decoding an image completely."""

    header: ImageHeader
    digest: bytes  # Of the file's content, or of the pixels if there is no file.
    thumbnail: bytes  # Grayscale, THUMBNAIL_SIDE pixels square.
    is_sixteen_bit: bool
    has_multiple_frames: bool


class _PixelLimitOverride(contextlib.AbstractContextManager[None]):
    """Raises Pillow's global pixel limit to `MAX_PIXELS` for as long as any thread is inside the context."""

    def __init__(self) -> None:
        self._lock, self._reader_count = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._reader_count:
                self._previous_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS
            self._reader_count += 1

    def __exit__(self, *exception_info: object) -> None:
        with self._lock:
            self._reader_count -= 1
            if not self._reader_count:
                Image.MAX_IMAGE_PIXELS = self._previous_limit


_PIXEL_LIMIT_OVERRIDE = _PixelLimitOverride()


def read_image(
    source: LazyImageSource, *, min_size: Size | None = None, sixteen_bit: SixteenBitRule = "stretch"
) -> Image.Image:
    """Returns the image as upright 8-bit RGB, without its alpha channel.

    Args:
        source: The image. The result can share memory with a PIL image.
        min_size: The upright (height, width) that the caller needs. A JPEG is decoded at a half, a quarter or an
            eighth of its size if that is still as large.
        sixteen_bit: How 16-bit values are reduced to 8 bits.
    """
    with _open_image(source, sixteen_bit) as (image, file):
        return _decode_image(image, file, min_size, sixteen_bit)


def copy_image(source: object, sixteen_bit: SixteenBitRule, float_scale: int | None = None) -> Image.Image:
    """Returns an array or a PIL image as an upright RGB image that shares no memory or file with it.

    `float_scale` is as in `convert_to_uint8`.
    """
    with _open_image(source, sixteen_bit, float_scale) as (image, _):
        return _decode_image(image, None, None, sixteen_bit).copy()


def read_image_size(source: LazyImageSource) -> Size:
    """Returns the upright (height, width), reading only the header."""
    with _open_image(source) as (image, _):
        return _read_header(image)[:2]


def inspect_image(source: LazyImageSource) -> ImageInfo:
    """Decodes all of the image, at reduced size if its format allows that. Raises `ImageError` if it is corrupt."""
    with _open_image(source) as (image, file):
        header = _read_header(image)
        is_sixteen_bit = image.mode.startswith(("I", "F")) or _is_sixteen_bit_color(image)
        # An MPO's second frame is a phone's depth map.
        has_multiple_frames = image.format != "MPO" and getattr(image, "is_animated", False)
        rgb = _decode_image(image, file, (THUMBNAIL_SIDE, THUMBNAIL_SIDE), "stretch")
        thumbnail = rgb.convert("L").resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BILINEAR).tobytes()
        content = file or io.BytesIO(rgb.tobytes())
        content.seek(0)
        digest = hashlib.file_digest(content, "sha256").digest()[:DIGEST_SIZE]  # type: ignore[call-overload]
        return ImageInfo(header, digest, thumbnail, is_sixteen_bit, has_multiple_frames)


def find_images(directory: Path) -> list[Path]:
    """Returns the sorted paths of the images in `directory` and its subdirectories, without hidden files."""
    return [Path(path) for path in list_files(directory) if is_image(path)]


def is_image(path: str) -> bool:
    """Returns whether `path` has the suffix of an image format."""
    return path.lower().endswith(IMAGE_SUFFIXES)


@contextlib.contextmanager
def _open_image(
    lazy_source: object, sixteen_bit: SixteenBitRule = "stretch", float_scale: int | None = None
) -> Iterator[tuple[Image.Image, IO[bytes] | None]]:
    """Yields the undecoded image and its file, if it has one. A decoding error in the block becomes an `ImageError`."""
    source = lazy_source() if callable(lazy_source) else lazy_source
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else getattr(source, "filename", "")
    try:
        if isinstance(source, str | os.PathLike | bytes):
            with _PIXEL_LIMIT_OVERRIDE, io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
                yield _validate_size(_open_file(file)), file
        else:
            image = source if isinstance(source, Image.Image) else _convert_array(source, sixteen_bit, float_scale)
            yield _validate_size(image), None
    except (*_PILLOW_ERRORS, Image.DecompressionBombError) as error:
        raise _make_image_error(name or str(lazy_source if callable(lazy_source) else "image"), error) from error


def _make_image_error(name: str, cause: Exception) -> ImageError:
    match cause:
        case UserError():
            return ImageError(name, str(cause))
        case FileNotFoundError():
            return ImageNotFoundError(name, "the image is missing")
        case OSError(strerror=reason) if reason:
            return ImageError(name, f"the image cannot be opened ({reason})")
        case Image.DecompressionBombError():
            return ImageError(name, f"the image {_EXCEEDS_PIXEL_LIMIT}")
    return ImageError(name, f"the image is truncated or corrupt ({cause}); copy or export it again")


def _open_file(file: IO[bytes]) -> ImageFile.ImageFile:
    """Does what `Image.open` does, without its warning for a large image, for which `_validate_size` raises."""
    Image.init()
    prefix = file.read(16)
    for factory, accepts_prefix in (Image.OPEN[name] for name in _FORMATS if name in Image.OPEN):
        if accepts_prefix and accepts_prefix(prefix) is True:
            file.seek(0)
            return factory(file, "")
    raise UserError("not an image in a known format; save it as JPEG or PNG" if prefix else "the file is empty")


def _validate_size(image: Image.Image) -> Image.Image:
    if not image.width or not image.height:
        raise UserError("the image has no pixels")
    if image.width * image.height > MAX_PIXELS:
        raise UserError(f"the {image.width:,}x{image.height:,} image {_EXCEEDS_PIXEL_LIMIT}")
    return image


def _read_orientation(image: Image.Image) -> int:
    """Parses `info`, since `getexif` decodes all of a PNG. A TIFF gives 1, since Pillow's reader orients it."""
    if not image.info.get("exif"):
        return 1
    exif = Image.Exif()
    with contextlib.suppress(*_PILLOW_ERRORS):  # Viewers and labeling tools show an image with corrupt EXIF as stored.
        exif.load(image.info["exif"])
        if (orientation := exif.get(ExifTags.Base.Orientation, 1)) in range(2, 9):
            return int(orientation)
    return 1


def _read_header(image: Image.Image) -> ImageHeader:
    orientation = _read_orientation(image)
    height, width = image.size if orientation >= 5 else image.size[::-1]
    return ImageHeader(height, width, orientation)


def _decode_image(
    image: Image.Image, file: IO[bytes] | None, min_size: Size | None, sixteen_bit: SixteenBitRule
) -> Image.Image:
    orientation = _read_orientation(image)
    if min_size and file:
        height, width = (max(1, int(side)) for side in min_size)
        image.draft(None, (height, width) if orientation >= 5 else (width, height))
    needs_low_bytes = sixteen_bit == "stretch" and _is_sixteen_bit_color(image)
    image.load()
    if file and needs_low_bytes:  # Pillow keeps only the high bytes, which for 12-bit color are almost zero.
        file.seek(0)
        pixels = cv2.imdecode(np.frombuffer(file.read(), np.uint8), cv2.IMREAD_UNCHANGED)
        if pixels is None:
            raise UserError("the 16-bit color image cannot be decoded; save it as PNG")
        image = _convert_array(pixels[..., 2::-1] if pixels.ndim == 3 else pixels, sixteen_bit)
    rgb = _convert_to_rgb(image, sixteen_bit)
    return rgb if orientation == 1 else _apply_orientation(rgb, orientation)


def _apply_orientation(image: Image.Image, orientation: int) -> Image.Image:
    """Returns the upright image, without metadata.

    Given the file's own metadata, `exif_transpose` would serialize it again, which fails for malformed tags. It would
    also obey XMP and a PNG's trailing chunks, and so disagree with `_read_header`.
    """
    image = image.copy()  # The original can be the caller's.
    image.info = {}
    image.getexif()[ExifTags.Base.Orientation] = orientation
    return ImageOps.exif_transpose(image)


def _is_sixteen_bit_color(image: Image.Image) -> bool:
    """Reads the raw mode, which Pillow discards when it loads `image`."""
    tiles: list = getattr(image, "tile", [])
    return bool(tiles) and image.format in ("PNG", "TIFF") and image.mode[:3] == "RGB" and ";16" in str(tiles[0].args)


def _convert_to_rgb(image: Image.Image, sixteen_bit: SixteenBitRule) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # `convert` would clip these modes at 255.
        pixels = np.asarray(image)
        if image.mode == "I" and pixels.min() >= 0 and 255 < pixels.max() <= 65535:
            pixels = pixels.astype(np.uint16)
        image = _convert_array(stretch_contrast(pixels) if sixteen_bit == "stretch" else pixels, sixteen_bit)
    elif image.mode == "P":  # A direct conversion to RGB warns if the palette has transparency.
        image = image.convert("RGBA")
    return image if image.mode == "RGB" else image.convert("RGB")


def _convert_array(array: object, sixteen_bit: SixteenBitRule, float_scale: int | None = None) -> Image.Image:
    if not hasattr(array, "__array__"):
        raise UserError(f"expected a path, a binary file, a PIL image or an RGB array, not {type(array).__name__}")
    pixels = np.asarray(array)
    if pixels.ndim not in (2, 3) or not pixels.size or (pixels.ndim == 3 and pixels.shape[2] > 4):
        message = f"expected an array of shape (height, width, 3) or (height, width), not {pixels.shape}"
        if pixels.ndim == 3 and pixels.shape[0] in (1, 3, 4):
            message += "; move the channels last with np.moveaxis(array, 0, -1)"
        elif pixels.ndim == 4:
            message += "; pass a batch as list(array)"
        raise UserError(message)
    if pixels.ndim == 3:
        pixels = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0]
    return Image.fromarray(np.ascontiguousarray(convert_to_uint8(pixels, sixteen_bit, float_scale)))
