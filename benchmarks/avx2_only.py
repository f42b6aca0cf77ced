"""The `quantkiln` command as on a CPU with AVX2 and no more: python -m benchmarks.avx2_only ..."""

import os

from pipelines.cli import main
from pipelines.cli.allocator import reuse_pages

LIMITS = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2"}
LIMITS |= {"MKL_ENABLE_INSTRUCTIONS": "AVX2", "NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": ""}

if __name__ == "__main__":
    os.environ.update(LIMITS)
    reuse_pages()
    import torch  # which reads all those as it starts

    found = torch.cpu.get_capabilities().items()
    features = {key: value for key, value in found if not key.startswith(("avx5", "avx_", "amx"))}
    torch.cpu.get_capabilities = lambda: features  # type: ignore[assignment]
    main()
