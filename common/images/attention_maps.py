"""Draws a detector's cross-attention for each object, as both papers do."""

from collections.abc import Sequence

import cv2
import numpy as np
from jaxtyping import Float
from PIL import Image

from common.images.drawing import draw_boxes, make_image_grid

PANEL_SIDE = 420
_TOKEN_NAMES = ("top", "left", "bottom", "right", "class")

BoxXYXY = tuple[float, float, float, float]


def resample_attention_map(
    attention_map: Float[np.ndarray, "rows columns"], map_box: BoxXYXY, image_size: tuple[int, int]
) -> Float[np.ndarray, "height width"]:
    """Returns `attention_map` with one value for each pixel of an image.

    Args:
        attention_map: The weight of each feature-map location.
        map_box: The region that the map covers, in pixels of the image. It can extend past the image.
        image_size: The image's (width, height).
    """
    origin, extent = np.array(map_box[:2]), np.subtract(map_box[2:], map_box[:2])
    crop_box = ((np.array([(0, 0), image_size]) - origin) / extent * attention_map.shape[::-1]).ravel().tolist()
    image = Image.fromarray(np.ascontiguousarray(attention_map, np.float32))
    return np.asarray(image.transform(image_size, Image.Transform.EXTENT, crop_box, Image.Resampling.BILINEAR))


def draw_attention(
    image: Image.Image,
    boxes_xyxy: Float[np.ndarray, "objects 4"],
    names: Sequence[str],
    scores: Float[np.ndarray, " objects"],
    attention_maps: Float[np.ndarray, "objects tokens rows columns"],
    map_box: BoxXYXY,
    *,
    font: str | None = None,
) -> Image.Image:
    """Returns an image grid with a heatmap for each object, or a row of heatmaps if objects have several tokens.

    Each map is normalized by its own maximum. `map_box` is the region that the maps cover. It and `boxes_xyxy` are in
    pixels of `image`.
    """
    scale, token_count = PANEL_SIDE / max(image.size), attention_maps.shape[1]
    panel_size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    x0, y0, x1, y1 = np.multiply(map_box, np.tile(np.divide(panel_size, image.size), 2))
    background = np.asarray(image.resize(panel_size).convert("L"))[..., None] * 0.6
    panels = []
    for box, name, score, object_maps in zip(boxes_xyxy * scale, names, scores, attention_maps, strict=True):
        for token_index, attention_map in enumerate(object_maps):
            panel = _overlay_heatmap(background, resample_attention_map(attention_map, (x0, y0, x1, y1), panel_size))
            token_name = _TOKEN_NAMES[token_index] if token_count == len(_TOKEN_NAMES) else f"token {token_index + 1}"
            caption = name if token_count == 1 else f"{name}: {token_name}"
            panels.append(draw_boxes(panel, [box], [caption], [score], font=font))
    if not panels:
        return image.resize(panel_size)
    return make_image_grid(panels, column_count=token_count if token_count > 1 else None)


def _overlay_heatmap(
    background: Float[np.ndarray, "height width 1"], weights: Float[np.ndarray, "height width"]
) -> Image.Image:
    intensity = np.sqrt(weights / max(weights.max(), 1e-12))  # On a linear scale, one sharp peak hides the others.
    colors = cv2.applyColorMap((255 * intensity).astype(np.uint8), cv2.COLORMAP_INFERNO)[..., ::-1]
    opacity = 0.85 * intensity[..., None]
    return Image.fromarray((background * (1 - opacity) + colors * opacity).astype(np.uint8))
