"""A conversation's sequence on onnxruntime-genai."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime_genai as genai

from converters.checkpoint.files import read_json
from converters.engine import Logits
from converters.lexicon import folder_lexicon
from converters.onnx.engine import built_for, force_token, has_provider
from converters.session import Placement, chosen_context, chosen_device, short_context


class OnnxSession:
    def __init__(self, folder: Path, wanted: Placement) -> None:
        described = read_json(folder / "genai_config.json")["model"]
        self.context = chosen_context(wanted, described["context_length"])
        own, present = built_for(described), list(filter(has_provider, ("cpu", "cuda", "dml")))
        usual = own if own in present else "cpu"
        self.device = chosen_device(wanted.device or usual, present, "onnxruntime-genai")
        self.short_context = short_context(folder, self.context)
        self.continues = self.device != "dml"
        self.lexicon = folder_lexicon(folder, described.get("eos_token_id"))
        config = genai.Config(str(folder))
        if self.device != own:
            config.clear_providers()
            if self.device != "cpu":
                config.append_provider(self.device)
        self.model = genai.Model(config)
        self.parameters = genai.GeneratorParams(self.model)
        self.parameters.set_search_options(max_length=self.context, do_sample=False)
        self.generator = genai.Generator(self.model, self.parameters)
        self.length = 0

    def rewind(self, length: int) -> None:
        if self.continues and length < self.length:
            self.generator.rewind_to(length)
        elif length < self.length:
            del self.generator  # free its cache first
            self.generator = genai.Generator(self.model, self.parameters)
        self.length = length

    def read(self, ids: Sequence[int]) -> Logits:
        if self.continues or not self.length:
            self.generator.append_tokens(np.array(ids, np.int32))
            logits = self.generator.get_output("logits")  # a millisecond sooner than get_logits
        else:
            # DirectML takes a further id only as the engine's own choice.
            (token,) = ids
            force_token(self.generator, token)
            logits = self.generator.get_logits()
        self.length += len(ids)
        return np.asarray(logits[0, -1], np.float32)
