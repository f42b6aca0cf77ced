"""This package validates a checkpoint in Hugging Face's layout once, and then reads it lazily."""
