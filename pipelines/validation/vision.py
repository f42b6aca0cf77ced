"""This module defines the `vision` check, of the file that holds an artifact's vision encoder."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, interpolate

from converters.checkpoint.source import Source
from converters.child import error_summary
from converters.registry import Artifact
from converters.runtime.engine import Embeddings, Image
from pipelines.inputs.model import Model
from pipelines.progress import step
from pipelines.store.cached_tensors import cached_tensors
from pipelines.store.manifest import Check
from pipelines.validation.checks import check
from pipelines.validation.reference import Reference
from quantizers.model.vision import COLOURS, Idefics3Encoder, VisionEncoder

# The tensors are also compared one by one, so these need only catch an engine that computes
# something else. They leave room for Q8_0, and for the engine's float16 attention.
MIN_COSINE, MAX_NORM_RATIO = 0.98, 1.05
MAX_FAULTS_SHOWN = 3


def probe_image(encoder: VisionEncoder) -> Tensor:
    """Make a picture of coloured blurs at several scales, as bytes [height, width, colours]."""
    generator = torch.Generator().manual_seed(0)
    fields = (torch.randn(1, COLOURS, n, n, generator=generator) / n**0.5 for n in (4, 12, 36))
    picture = torch.cat([interpolate(f, encoder.input_size, mode="bicubic") for f in fields]).sum(0)
    return (picture.mul(3).sigmoid() * 255).byte().permute(1, 2, 0).contiguous()


def engine_image(source: Source) -> Image:
    """Return the picture for an engine. One that cuts images into tiles gets a row of copies."""
    encoder = source.vision and source.vision.encoder
    assert encoder
    tiles = encoder.tiles if isinstance(encoder, Idefics3Encoder) else 1
    return probe_image(encoder).repeat(1, tiles, 1).numpy()


def source_embeddings(model: Model) -> Tensor:
    vision = model.source.vision

    def compute() -> dict[str, Tensor]:
        assert vision and vision.encoder
        with step("Running the source's vision encoder", None):
            return {"rows": vision.encoder.embeddings(vision.weight, probe_image(vision.encoder))}

    return cached_tensors(model.cache, "reference", model.vision_digest, compute)["rows"]


def read_back_vision(artifact: Artifact, source: Source) -> tuple[list[Path], list[Check]]:
    """Return the artifact's files that hold the source's encoder, and a failure for each other."""
    vision = source.vision
    if not vision or vision.problem:
        return [], []
    intact, failures = [], []
    for path in artifact.format.vision_files(artifact.path):
        try:
            faults = list(artifact.format.converter.vision_differences(path, vision))
        except Exception as error:  # each format's library has its own exception types
            faults = [f"it cannot be read ({error_summary(error)})"]
        if faults:
            more = f"; and {rest} more" if (rest := len(faults[MAX_FAULTS_SHOWN:])) else ""
            detail = f"{path.name}: {'; '.join(faults[:MAX_FAULTS_SHOWN])}{more}"
            failures.append(check("vision", False, detail))
        else:
            intact.append(path)
    return intact, failures


def vision_checks(embeddings: Mapping[Path, Embeddings], reference: Reference) -> Iterator[Check]:
    """Compare each file's embeddings of the picture, from the engine, with the source's."""
    for path, rows in embeddings.items():
        assert reference.image_embeddings
        yield _compare(path, torch.from_numpy(rows), reference.image_embeddings())


def _compare(path: Path, actual: Tensor, expected: Tensor) -> Check:
    if actual.shape != expected.shape:
        shapes = f"have the shape {list(actual.shape)}, not {list(expected.shape)}"
        return check("vision", False, f"{path.name}: an image's embeddings {shapes}")
    cosine = float(cosine_similarity(actual, expected).mean())
    ratio = float(actual.norm() / expected.norm())
    detail = (
        f"{path.name}: an image's embeddings have a mean cosine of {cosine:.5f} to the source's, "
        f"and {ratio:.3f} times their norm; the limits are {MIN_COSINE} and {MAX_NORM_RATIO}"
    )
    passed = cosine >= MIN_COSINE and 1 / MAX_NORM_RATIO <= ratio <= MAX_NORM_RATIO
    return check("vision", passed, detail)
