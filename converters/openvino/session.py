"""A conversation's sequence on OpenVINO's runtime."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import openvino as ov

from converters.checkpoint.files import read_json
from converters.engine import Logits
from converters.errors import InputError
from converters.lexicon import folder_lexicon
from converters.openvino.engine import model_inputs
from converters.openvino.plan import SMALLEST_GROUP
from converters.openvino.reader import MODEL_FILE, matrix_constants
from converters.session import Placement, chosen_context, chosen_device, short_context


class OpenVinoSession:
    def __init__(self, folder: Path, wanted: Placement) -> None:
        config, core = read_json(folder / "config.json"), ov.Core()
        trained = config.get("max_position_embeddings") or config["seq_length"]
        self.device = chosen_device(wanted.device or "CPU", core.available_devices, "OpenVINO")
        self.continues = not self.device.startswith("NPU")
        # The NPU plugin reads a prompt in chunks, and turns the first by longrope's short factors.
        most = trained if self.continues else min(trained, short_context(folder, trained))
        self.context = chosen_context(wanted, most)
        self.short_context = short_context(folder, self.context)
        self.lexicon = folder_lexicon(folder)
        if not self.continues:
            _check_for_npu(folder)
        hints = {} if self.continues else _static_shapes(self.context)
        compiled = core.compile_model(folder / MODEL_FILE, self.device, hints)
        self.request = compiled.create_infer_request()
        self.names = {name for port in compiled.inputs for name in port.get_names()}
        self.length = 0

    def rewind(self, length: int) -> None:
        if not length:
            self.request.reset_state()
        elif length < self.length:
            for cache in self.request.query_state():  # [batch, heads, sequence, channels]
                cache.state = ov.Tensor(cache.state.data[:, :, :length].copy())
        self.length = length

    def read(self, ids: Sequence[int]) -> Logits:
        inputs = model_inputs(ids, self.length)
        given = {name: inputs[name] for name in self.names}
        outputs = self.request.infer(given, share_outputs=True)
        self.length += len(ids)
        return np.asarray(outputs["logits"][0, -1], np.float32)


def _check_for_npu(folder: Path) -> None:
    constants = matrix_constants(ov.Core().read_model(folder / MODEL_FILE))
    widths = [each.shape[-1] for each in constants if each.get_element_type().bitwidth == 4]
    if unfit := [width for width in widths if width % SMALLEST_GROUP["npu"]]:
        raise InputError(
            f"{folder} has 4-bit groups of {unfit[0]}, which the NPU plugin does not compile. "
            "Build a target with device: npu, or choose another --device."
        )


def _static_shapes(context: int) -> dict[str, str]:
    """What openvino-genai tells an NPU."""
    return {
        "NPU_USE_NPUW": "YES",
        "NPUW_LLM": "YES",
        "NPUW_LLM_BATCH_DIM": "0",
        "NPUW_LLM_SEQ_LEN_DIM": "2",
        "NPUW_LLM_MAX_PROMPT_LEN": str(context),
        "NPUW_LLM_MIN_RESPONSE_LEN": "1",
    }
