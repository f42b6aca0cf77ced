"""A vocabulary, its special ids and its chat template."""
