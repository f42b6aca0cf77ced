"""Make a random LoRA adapter for a tiny model."""

import copy

import peft
import torch


def save_lora(oracle, folder):
    """Adapt every projection, with a scale of 1. Return the merged model."""
    torch.manual_seed(1)
    config = peft.LoraConfig(r=4, lora_alpha=4, target_modules=r"(?!.*vision).*\.layers\..*_proj")
    model = peft.get_peft_model(copy.deepcopy(oracle), config)
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            if "lora_B" in name:
                tensor.normal_(std=0.3)
    model.save_pretrained(folder, save_embedding_layers=False)
    return model.merge_and_unload()
