"""A sparse MLP computes only the neurons that a small predictor picks, as PowerInfer does."""
