"""Everything the two detectors share."""
