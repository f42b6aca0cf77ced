"""Run the `quantkiln` command as if the CPU had nothing newer than AVX2.

python -m benchmarks.avx2_only ARGUMENTS...
"""

import os

from pipelines.cli import main
from pipelines.cli.allocator import reuse_pages

LIMITS = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2"}
LIMITS |= {"MKL_ENABLE_INSTRUCTIONS": "AVX2", "NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": ""}

if __name__ == "__main__":
    os.environ.update(LIMITS)
    reuse_pages()
    import torch  # It reads those variables as it is imported.

    capabilities = torch.cpu.get_capabilities().items()
    features = {
        key: value for key, value in capabilities if not key.startswith(("avx5", "avx_", "amx"))
    }
    torch.cpu.get_capabilities = lambda: features  # type: ignore[assignment]
    main()
