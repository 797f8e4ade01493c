"""Image decoding, preprocessing and drawing."""
