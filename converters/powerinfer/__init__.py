"""This package writes and runs PowerInfer's sparse GGUF, for ReLU models.

Most of a ReLU model's MLP neurons output zero for a token. The file holds a small predictor for
each block, and the engine computes only the neurons that it predicts will fire. The package builds
on `converters.gguf`.
"""

from pathlib import Path
from typing import Any, Self

from pydantic import Field, model_validator

from converters.format import Format, FormatStage
from converters.gguf import GGUF, is_gguf, split_parts
from converters.target import Target

MAGIC = b"PWRI"
DEFAULT_RECALL = 0.98


class PowerInferTarget(Target):
    types = ("f16", "Q4_0")
    companion_key = "predictors"

    type: str
    predictors: str | None = Field(
        default=None, min_length=1, description="A Hub id or folder. Without it they are trained."
    )
    recall: float = Field(
        default=DEFAULT_RECALL, ge=0.5, lt=1, description="The share of firing neurons to predict."
    )
    predictor_rank: int | None = Field(
        default=None, strict=True, gt=0, multiple_of=32, description="By default chosen per block."
    )

    @model_validator(mode="before")
    @classmethod
    def _has_no_mixes(cls, values: Any) -> Any:
        if isinstance(values, dict) and (values.get("size") or values.get("max_kld")):
            raise ValueError("PowerInfer has no mixes of types; give type: f16 or Q4_0")
        return values

    @model_validator(mode="after")
    def _training_keys_apply(self) -> Self:
        if self.predictors and (self.predictor_rank or self.recall != DEFAULT_RECALL):
            raise ValueError("recall and predictor_rank are for training, not for given predictors")
        return self

    def exporter_reads_text(self, text_given: bool) -> bool:
        return True


def _recognises(path: Path) -> bool:
    if not is_gguf(path):
        return False
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


POWERINFER = Format(
    PowerInferTarget,
    "converters.powerinfer.converter:PowerInferConverter",
    "converters.powerinfer.engine:PowerInfer",
    runs_on="PowerInfer",
    key_file=GGUF.key_file,
    recognises=_recognises,
    weight_files=split_parts,
    default_types=("Q4_0",),
    file_name="model-{}.powerinfer.gguf",
    library="powerinfer",
    card=Path(__file__).with_name("card.md").read_text("utf-8"),
    colours=("#0f766e", "#5eead4"),
    starter={"type": "Q4_0"},
    starter_name="sparse",
    stage=FormatStage("predictors", "PowerInfer's predictors and firing counts"),
)
