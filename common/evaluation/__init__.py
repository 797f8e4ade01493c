"""COCO metrics, matching of detections to labeled objects, and the HTML report."""
