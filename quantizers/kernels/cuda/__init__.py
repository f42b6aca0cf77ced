"""The inner loops of rounding on an NVIDIA card."""
