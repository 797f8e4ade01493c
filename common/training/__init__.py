"""The training loop, its step, and the files of a run."""
