"""Builds on a Ray cluster: `driver.py` hands out the `tasks.py`."""

import os

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
# The nodes' progress as plain lines. Ray reads these when it is imported.
os.environ.setdefault("RAY_COLOR_PREFIX", "0")
os.environ.setdefault("RAY_DEDUP_LOGS", "0")
