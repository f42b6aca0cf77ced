"""Each kind of layer is one file here, and `base.py` says what it must describe."""
