"""This package keeps what outlasts a run: the cache, and the output folder with its manifest."""
