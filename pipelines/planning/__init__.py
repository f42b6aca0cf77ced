"""This package turns a recipe and a model's headers into a checked Plan. See `preflight.py`."""
