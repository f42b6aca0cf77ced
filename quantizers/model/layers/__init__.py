"""Each kind of layer is one file here, and `base.py` says what it must describe."""

from quantizers.model.layers.attention import Attention
from quantizers.model.layers.base import Layer, ScalePair
from quantizers.model.layers.gated_delta_net import GatedDeltaNet
from quantizers.model.layers.mlp import MLP, MLP_ROLES
from quantizers.model.layers.moe import MoE
from quantizers.model.layers.short_conv import ShortConv

__all__ = [
    "MLP",
    "MLP_ROLES",
    "Attention",
    "GatedDeltaNet",
    "Layer",
    "MoE",
    "ScalePair",
    "ShortConv",
]
