"""These kernels are compiled by numba. It is slow to import, so they load on first use."""
