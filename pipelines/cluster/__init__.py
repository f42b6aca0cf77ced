"""Builds on a Ray cluster: `driver.py` hands out the `tasks.py`."""
