"""A reader for each annotation format, the code that they share, and a writer for COCO."""
