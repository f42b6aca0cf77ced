"""Bit allocation chooses a quantization type for each matrix, for the least KLD within a size.

1. `sensitivity.py` measures, once for a model, how much noise in each matrix raises the KLD.
2. `estimates.py` quantizes a few rows of a matrix in each type, to estimate each type's KLD.
3. `corrections.py` adjusts an estimate for what the other matrices do to the error under `gptq`.
4. `knapsack.py` picks one type for each matrix, so that the sum of the estimates is least.

`pipelines/quantizing/kld_estimates.py` runs and caches the first three steps, and
`pipelines/building/allocation.py` runs the last.
"""
