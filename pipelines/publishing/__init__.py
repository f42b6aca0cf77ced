"""Publishing a build on the Hugging Face Hub. Start at `command.py`."""
