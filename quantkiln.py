"""Starts the command, also as `python -m quantkiln`.

Many projects have a `pipelines` of their own, which may come first on the import path.
"""

import sys
from importlib import import_module
from pathlib import Path

PACKAGES = ("converters", "quantizers", "pipelines")


def import_own_packages() -> None:
    """Their modules are then found through them, whatever the path is."""
    sys.path.insert(0, str(Path(__file__).resolve().parent))
    for package in PACKAGES:
        import_module(package)
    sys.path.append(sys.path.pop(0))


def main() -> None:
    import_own_packages()
    import_module("pipelines.cli").main()


if __name__ == "__main__":
    main()
