"""This package reads a tokenizer's vocabulary, special token ids and chat template."""
