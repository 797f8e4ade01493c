"""Files, directories, caches, logging, signals and input limits."""
