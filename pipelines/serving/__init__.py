"""Talking to an artifact: in the terminal, or over the OpenAI API. Nothing here imports torch."""
