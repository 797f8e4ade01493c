"""Writes YOLO datasets whose files have the same bytes with any library version."""

import numpy as np

SIDE = 32
NAMES = ("disc", "square", "triangle")


def make_scene(seed, shift=0):
    """Returns the pixels and the (label, x0, y0, x1, y1) rows of two squares, moved `shift` pixels to the right."""
    rng = np.random.RandomState(seed)  # Its stream is frozen, unlike `default_rng`'s.
    pixels = rng.randint(0, 120, (4, 4, 3)).astype(np.uint8).repeat(SIDE // 4, 0).repeat(SIDE // 4, 1)
    objects = []
    for label in rng.randint(len(NAMES), size=2):
        (x, y), side = rng.randint(0, 17, 2), rng.randint(8, 13)
        pixels[y : y + side, x + shift : x + shift + side] = 130 + 125 * np.eye(3)[label]
        objects.append((label, x + shift, y, x + shift + side, y + side))
    return pixels, objects


def write_example(path, pixels, objects):
    """Writes the image as a PPM, which is recognized whatever its suffix, and its labels beside it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"P6 %d %d 255\n" % pixels.shape[1::-1] + pixels.tobytes())
    scale = np.tile(pixels.shape[1::-1], 2)
    rows = [
        (label, *np.divide([(x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0], scale))
        for label, x0, y0, x1, y1 in objects
    ]
    path.with_suffix(".txt").write_text("".join(" ".join(map(str, row)) + "\n" for row in rows))


def write_dataset(directory, image_count=24):
    """Writes a dataset without splits in which the first label file repeats a row, and returns `directory`."""
    for index in range(image_count):
        pixels, objects = make_scene(index)
        write_example(directory / f"{index:02}.ppm", pixels, [*objects, objects[0]] if index == 0 else objects)
    (directory / "classes.txt").write_text("\n".join(NAMES))
    return directory
