"""This package builds on a Ray cluster. `driver.py` submits the functions in `tasks.py`."""

import os

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
# These make Ray print the nodes' progress as plain lines. It reads them when it is imported.
os.environ.setdefault("RAY_COLOR_PREFIX", "0")
os.environ.setdefault("RAY_DEDUP_LOGS", "0")
