"""Compiled by numba, which is slow to import: callers import these on first use."""
