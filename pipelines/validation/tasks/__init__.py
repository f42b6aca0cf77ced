"""Task scores, by lm-evaluation-harness."""
