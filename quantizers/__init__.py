"""Arithmetic on tensors: no files, no recipes, no engines."""
