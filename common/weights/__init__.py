"""Model directories, downloads, conversion of other libraries' checkpoints, and transfer to a new model."""
