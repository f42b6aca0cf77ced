"""Checks that a file holds the source's model, independently of its scores."""
