"""Draws captioned boxes on images, and arranges images in grids."""

import colorsys
import contextlib
import math
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float
from PIL import Image, ImageDraw, ImageFont, ImageOps

from common.errors import UserError

_UPSCALED_SIDE = 480  # Much smaller images are upscaled to at least this, or captions would hide their objects.
_MAX_PANEL_SIDE = 640
_PANEL_GAP = 8
_GRID_BACKGROUND = (32, 33, 36)
# Pillow's default font has little beyond ASCII. These ship with Linux, macOS or Windows, and Pillow finds them by name.
_SYSTEM_FONTS = (
    "DejaVuSans.ttf",
    "NotoSansCJK-Regular.ttc",
    "wqy-microhei.ttc",
    "wqy-zenhei.ttc",
    "Arial Unicode.ttf",
    "msyh.ttc",
    "malgun.ttf",
    "arial.ttf",
)

_Font = ImageFont.FreeTypeFont | ImageFont.ImageFont
_Rectangle = tuple[float, float, float, float]


def draw_boxes(
    image: Image.Image,
    boxes_xyxy: Float[np.ndarray, "objects 4"] | Sequence[Sequence[float]],
    names: Sequence[str],
    scores: Float[np.ndarray, " objects"] | Sequence[float] | None = None,
    *,
    font: str | Path | None = None,
) -> Image.Image:
    """Returns a copy of `image` with captioned boxes. A small image is upscaled by an integer factor.

    Args:
        image: The image to draw on.
        boxes_xyxy: In pixels of `image`. Earlier boxes are drawn on top of later ones.
        names: Each box's caption, which also determines its color.
        scores: Appended to the captions.
        font: The path of a TTF, TTC or OTF file. The default is a font that has the characters of `names`, if any.
    """
    scale = math.ceil(_UPSCALED_SIDE / max(image.size)) if max(image.size) < _UPSCALED_SIDE * 2 / 3 else 1
    output = image.convert("RGB").resize((image.width * scale, image.height * scale), Image.Resampling.NEAREST)
    output.info = {}  # The source file's compression and color profile can be invalid for RGB.
    corners = np.sort(np.asarray(boxes_xyxy, float).reshape(-1, 2, 2) * scale, axis=1)
    boxes = corners.clip(0, np.array(output.size) - 1).reshape(-1, 4).tolist()
    font_size = max(12, round(math.sqrt(output.width * output.height) / 42))
    caption_font = _load_font(font, font_size, "".join(names))
    draw = ImageDraw.Draw(output)
    for box, name in reversed(list(zip(boxes, names, strict=True))):
        draw.rectangle(box, outline=get_class_color(name), width=max(2, round(font_size / 6)))

    captions = []
    rectangles: list[_Rectangle] = []
    for index, (box, name) in enumerate(zip(boxes, names, strict=True)):
        captions.append(" ".join(name.split()) + ("" if scores is None else f" {scores[index]:.2f}"))
        caption_size = draw.textlength(captions[-1], caption_font) + font_size / 2, font_size * 1.3
        rectangles.append(_position_caption(box, caption_size, output.size, rectangles[-100:]))
    for (x0, y0, x1, y1), name, caption in reversed(list(zip(rectangles, names, captions, strict=True))):
        red, green, blue = class_color = get_class_color(name)
        text_color = "black" if 0.299 * red + 0.587 * green + 0.114 * blue > 140 else "white"
        draw.rectangle((x0, y0, x1, y1), fill=class_color)
        draw.text(((x0 + x1) / 2, (y0 + y1) / 2), caption, fill=text_color, font=caption_font, anchor="mm")
    return output


def make_image_grid(images: Sequence[Image.Image], *, column_count: int | None = None) -> Image.Image:
    """Returns `images` as one image, in row-major order. By default the grid is about square."""
    if not images:
        raise ValueError("images is empty, but an image grid needs at least one image.")
    max_size = _MAX_PANEL_SIDE, _MAX_PANEL_SIDE
    panels = [ImageOps.contain(image, max_size) if max(image.size) > _MAX_PANEL_SIDE else image for image in images]
    column_count = column_count or math.ceil(math.sqrt(len(panels)))
    row_count = math.ceil(len(panels) / column_count)
    stride_x = max(panel.width for panel in panels) + _PANEL_GAP
    stride_y = max(panel.height for panel in panels) + _PANEL_GAP
    grid = Image.new("RGB", (column_count * stride_x + _PANEL_GAP, row_count * stride_y + _PANEL_GAP), _GRID_BACKGROUND)
    for index, panel in enumerate(panels):
        row, column = divmod(index, column_count)
        margin_x, margin_y = (_PANEL_GAP + stride_x - panel.width) // 2, (_PANEL_GAP + stride_y - panel.height) // 2
        grid.paste(panel, (column * stride_x + margin_x, row * stride_y + margin_y))
    return grid


def get_class_color(name: str) -> tuple[int, int, int]:
    """Returns a saturated RGB color that depends only on `name`, so a class has one color in every image and run."""
    checksum = zlib.crc32(name.encode(errors="replace"))
    saturation, value = ((0.85, 1.0), (0.55, 1.0), (0.95, 0.75))[checksum // 360 % 3]
    red, green, blue = colorsys.hsv_to_rgb(checksum % 360 / 360, saturation, value)
    return round(255 * red), round(255 * green), round(255 * blue)


def require_font(font: str | None) -> None:
    """Raises `UserError` if the file `font` is unreadable, so that a command fails before its first drawing."""
    _load_font(font or None, 12, "")


def _position_caption(
    box: list[float], caption_size: tuple[float, float], image_size: tuple[int, int], occupied: list[_Rectangle]
) -> _Rectangle:
    """Returns the first rectangle above, below or inside `box` that overlaps none of `occupied`, or else the first."""
    (width, height), (image_width, image_height) = caption_size, image_size
    x = max(0, min(box[0], image_width - width))
    tops = [y for y in (box[1] - height, box[3], box[1], box[3] - height) if 0 <= y <= image_height - height] or [0]
    neighbors = [other for other in occupied if other[0] < x + width and x < other[2]]
    y = next((y for y in tops if not any(other[1] < y + height and y < other[3] for other in neighbors)), tops[0])
    return x, y, x + width, y + height


def _load_font(path: str | Path | None, size: int, text: str) -> _Font:
    """Returns the font at `path`. Without one, returns a system font if `text` needs it, or else Pillow's default."""
    if path is not None:
        try:
            return ImageFont.truetype(Path(path).expanduser(), size)
        except OSError as error:
            raise UserError(f"Cannot read the font {path}. Give the path of a .ttf, .ttc or .otf file.") from error
    characters = {character for character in text if not character.isascii()}
    for name in _SYSTEM_FONTS if characters else ():
        with contextlib.suppress(OSError):
            font = ImageFont.truetype(name, size)
            missing_glyph = bytes(font.getmask("\uffff"))  # U+FFFF is a noncharacter, which no font has.
            if all(bytes(font.getmask(character)) != missing_glyph for character in characters):
                return font
    return ImageFont.load_default(size)
