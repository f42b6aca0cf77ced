"""This package scores the source and the artifacts on tasks of lm-evaluation-harness."""
