"""From files to batches: readers, validation, augmentation and the input pipeline."""
