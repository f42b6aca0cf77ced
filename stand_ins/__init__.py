"""Models and damaged files that the tests and the benchmarks share."""
