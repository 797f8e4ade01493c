"""The inference path from images to detections, shared by training, evaluation, prediction and the Python API."""
