"""These are the GPU versions of the searches. Those in Triton are for NVIDIA only."""
