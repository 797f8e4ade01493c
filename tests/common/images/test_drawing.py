"""Boxes, captions and image grids."""

import struct

import numpy as np
import pytest
from PIL import Image, ImageFont

from common.errors import UserError
from common.images.drawing import draw_boxes, get_class_color, make_image_grid


def write_scaled_font(path, scale):
    """Writes Pillow's default font with glyphs `scale` times as large, and returns `path`."""
    content = bytearray(ImageFont.load_default(12).font_bytes)
    [head_offset] = struct.unpack_from(">I", content, content.index(b"head") + 8)  # From the table directory.
    [units_per_em] = struct.unpack_from(">H", content, head_offset + 18)
    struct.pack_into(">H", content, head_offset + 18, units_per_em // scale)
    path.write_bytes(content)
    return path


def draw_cat(font=None):
    return draw_boxes(Image.new("RGB", (640, 480)), [[100, 100, 110, 200]], ["cat"], font=font)


def test_boxes_are_drawn_on_a_copy_in_their_class_color():
    image = Image.new("RGB", (640, 480))
    actual = draw_boxes(image, [[100, 100, 200, 200], [300, 100, 400, 200]], ["cat", "dog"], [0.9, 0.8])
    assert actual.size == image.size and image.getbbox() is None
    cat_color, dog_color = get_class_color("cat"), get_class_color("dog")
    assert [actual.getpixel((x, 150)) for x in (100, 150, 300)] == [cat_color, (0, 0, 0), dog_color]
    assert cat_color != dog_color


def test_small_image_is_upscaled_so_that_the_caption_does_not_cover_the_object():
    actual = draw_boxes(Image.new("RGB", (64, 64)), np.array([[20, 20, 30, 30]]), ["triangle"], np.array([0.5]))
    assert actual.size == (512, 512) and actual.crop((165, 165, 235, 235)).getbbox() is None


@pytest.mark.parametrize("size", [(1, 1), (2000, 3), (3, 2000)])
@pytest.mark.parametrize("boxes", [[], [[0, 0, 0, 0]], [[9000, 50, -5, -5]]])
def test_degenerate_sizes_and_boxes_are_drawn(size, boxes):
    actual = draw_boxes(Image.new("L", size), boxes, ["two\nlines 猫"] * len(boxes))
    assert actual.mode == "RGB" and (actual.getbbox() is None) == (not boxes)


def test_captions_use_the_font_argument(tmp_path):
    default = draw_cat()
    assert draw_cat(write_scaled_font(tmp_path / "same.ttf", 1)) == default
    enlarged = draw_cat(write_scaled_font(tmp_path / "large.ttf", 2))
    default_width, enlarged_width = (image.getbbox()[2] - 100 for image in (default, enlarged))
    assert enlarged_width > 1.5 * default_width


def test_unreadable_font_raises_user_error(tmp_path):
    with pytest.raises(UserError, match=r"absent\.ttf"):
        draw_cat(tmp_path / "absent.ttf")


def test_image_grid_contains_every_image():
    sizes_by_color = {(255, 0, 0): (900, 90), (0, 255, 0): (50, 70), (0, 0, 255): (9, 9)}
    grid = make_image_grid([Image.new("RGB", size, color) for color, size in sizes_by_color.items()])
    assert sizes_by_color.keys() < {color for _, color in grid.getcolors()}
