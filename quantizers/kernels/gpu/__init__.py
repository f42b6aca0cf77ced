"""These are the GPU versions of the searches. `triton_search.py` is for NVIDIA only."""
