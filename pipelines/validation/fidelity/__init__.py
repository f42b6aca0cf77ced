"""This package checks that a file holds the source's model, independently of its scores."""
