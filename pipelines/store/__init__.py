"""What outlasts a run: the cache, and the output folder with its manifest."""
