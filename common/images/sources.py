"""The types in which an image can be passed."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

ImageSource = str | Path | bytes | Image.Image | np.ndarray
"""A file's path, its bytes, or decoded pixels."""

LazyImageSource = ImageSource | Callable[[], ImageSource]
"""An `ImageSource`, or a picklable function that returns one when the image is read."""
