"""This package publishes a build on the Hugging Face Hub. Start reading at `command.py`."""
