"""Export a model with optimum-intel, and quantize it with NNCF.

python -m benchmarks.with_nncf SOURCE TEXT SAMPLES OUTPUT
"""

import sys
from pathlib import Path

import nncf
import openvino as ov
from optimum.exporters.openvino import main_export
from optimum.intel import OVConfig

from benchmarks.peers import CONTEXT
from converters.openvino.engine import model_inputs
from converters.openvino.tokenizer import write_tokenizer_models
from fixtures.sources import open_source
from pipelines.inputs.texts import text_sequences


def main(source: str, text: str, samples: str, output: str) -> None:
    main_export(source, output, task="text-generation-with-past", ov_config=OVConfig(dtype="fp16"))
    write_tokenizer_models(Path(output))
    tokenizer = open_source(Path(source), "peer").tokenizer
    sequences = text_sequences(text, tokenizer, int(samples), CONTEXT).tolist()
    core, path = ov.Core(), Path(output, "openvino_model.xml")
    core.set_property({"ENABLE_MMAP": False})
    model = nncf.compress_weights(
        core.read_model(path),
        mode=nncf.CompressWeightsMode.INT4_SYM,
        ratio=0.8,
        group_size=64,
        awq=True,
        scale_estimation=True,
        dataset=nncf.Dataset([model_inputs(ids, 0) for ids in sequences]),
        subset_size=len(sequences),
    )
    ov.save_model(model, path, compress_to_fp16=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
