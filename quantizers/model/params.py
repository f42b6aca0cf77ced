"""These are a block's loaded tensors, and the operations that all kinds of layer share."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from quantizers.kernels.matmul import Matmul, linear


class Params(dict[str, Tensor]):
    """A block's tensors are keyed by role or expert slice, and multiplied by `matmul`."""

    def __init__(self, tensors: Mapping[str, Tensor], matmul: Matmul = linear) -> None:
        super().__init__(tensors)
        self.matmul = matmul

    def replace(self, tensors: Mapping[str, Tensor]) -> "Params":
        return Params({**self, **tensors}, self.matmul)

    def project(self, role: str, x: Tensor) -> Tensor:
        """Apply a matrix with its bias."""
        return self.matmul(x, self[role], self.get(f"{role}_bias"))

    def look_up(self, role: str, ids: Tensor) -> Tensor:
        """Return a table's rows, plus its bias, which it has only as a gradient probe."""
        return self[role][ids] + self.get(f"{role}_bias", 0)


def gradient_probes(params: Params, roles: Iterable[str], tokens: int) -> dict[str, Tensor]:
    """Give each matrix a bias for each token, whose gradient is that at the matrix's output."""
    probes = {}
    for role in roles:
        zeros = params[role].new_zeros(tokens, len(params[role]))
        probes[f"{role}_bias"] = zeros.add_(params.get(f"{role}_bias", 0)).requires_grad_()
    return probes


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    x = x.float()
    mean_square = torch.linalg.vector_norm(x, dim=-1, keepdim=True) ** 2 / x.shape[-1]
    return (x * torch.rsqrt(mean_square + epsilon)).to(weight.dtype) * weight


def soft_cap(values: Tensor, cap: float | None) -> Tensor:
    return cap * (values / cap).tanh() if cap else values
