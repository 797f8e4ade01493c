"""The automatic training settings that depend on the platform."""

import jax


def get_default_batch_size() -> int:
    """Returns the number of images in a step, over all devices."""
    return 4 if jax.default_backend() == "cpu" else max(8, jax.device_count())


def get_default_epochs(image_count: int, image_size: int) -> float:
    """Returns the number of epochs. Small datasets get more epochs, and large ones more steps.

    A CPU gets fewer, in proportion to the cost of an image above `image_size` 600.
    """
    epochs_for_250_images = 14 * min(1, 600 / image_size) ** 2 if jax.default_backend() == "cpu" else 30
    return epochs_for_250_images * (250 / image_count) ** 0.5
