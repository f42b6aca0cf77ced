"""This package opens models and texts, from a local folder or the Hugging Face Hub."""
