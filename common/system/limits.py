"""Upper limits on inputs. A larger input is rejected before it costs time or memory."""

MAX_PIXELS = 210_000_000  # Per image.
MAX_OBJECTS = 2_000  # Per image.
MAX_CLASSES = 10_000  # Per dataset.
MAX_ANNOTATION_BYTES = 2 * 10**9  # Per annotation file.
