"""Configs: ml-collections where users write them, typed dataclasses inside."""
