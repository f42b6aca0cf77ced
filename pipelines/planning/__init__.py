"""From a recipe and headers to one checked Plan. Start at `preflight.py`."""
