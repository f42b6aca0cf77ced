"""This package defines a recipe's keys, and reads and validates recipes."""
