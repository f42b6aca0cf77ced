"""Feed-forward layers that compute only the neurons that a predictor picks."""
