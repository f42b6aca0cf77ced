"""The inner loops of rounding on a GPU. `fused.py` is for NVIDIA alone."""
