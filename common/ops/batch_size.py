"""The inference batch size with the best throughput on each platform."""

from common.runtime import Runtime
from common.spec import Preprocessing, Size


def choose_device_batch_size(padded_shape: Size, preprocessing: Preprocessing, runtime: Runtime) -> int:
    """Returns the images for each device: the largest power of two within the platform's pixel budget, or 1."""
    max_pixels, max_batch_size = (2**21, 32) if runtime.cpu else (2**24, 64)
    if runtime.cpu and preprocessing.resize == "short_side":
        max_pixels //= 4  # Without a decoding loop to amortize, a larger batch only overflows the CPU's caches.
    image_count = max(1, max_pixels // (padded_shape[0] * padded_shape[1]))
    return min(max_batch_size, 1 << (image_count.bit_length() - 1))
