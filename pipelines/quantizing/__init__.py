"""This package runs the stages that take hours, and keeps their results in the cache.

They are generating text, the KLD estimates for bit allocation, quantization and distillation. Their
cache keys cover only this package, `quantizers` and the store, so it may import nothing else that
affects a result. All other inputs arrive as values, and are hashed into the keys. `pyproject.toml`
enforces this.
"""
