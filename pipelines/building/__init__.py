"""From a Plan to files and their records. Start at `builder.py`."""
