"""The command line of both detectors."""
