"""This package turns a Plan into files and a manifest. `builder.py` has the stages in order."""
