"""Run OpenVINO folders through optimum-intel, in a process where it may patch transformers."""

import torch

from converters.openvino.engine import FLOAT32_HINTS


def run(folders, ids, count):
    """Yield for each folder the logits of `ids`, and `ids` followed by `count` greedy tokens."""
    from optimum.intel import OVModelForCausalLM

    prompt = torch.tensor([ids])
    given = {"input_ids": prompt, "attention_mask": torch.ones_like(prompt)}
    for folder in folders:
        model = OVModelForCausalLM.from_pretrained(
            folder, trust_remote_code=False, ov_config=dict(FLOAT32_HINTS)
        )
        logits = model(**given).logits[0].clone().numpy()
        whole = model.generate(**given, max_new_tokens=count, do_sample=False, eos_token_id=None)
        yield logits, whole[0].tolist()
