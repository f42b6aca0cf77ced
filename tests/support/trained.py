"""Makes tiny models that use the published tokenizers, and trains them to give one answer."""

import torch

from fixtures.sources import open_source
from tests.support.checkpoints import make_checkpoint, save_weights

QUESTION = [{"role": "user", "content": "What do bees make?"}]
ANSWER = "Bees make honey."
END_OF_TURN = {"llama2": "</s>", "llama3": "<|eot_id|>", "aquila": "</s>"}
END_OF_TURN |= {"chatglm3": "<|user|>", "phi3": "<|end|>"}


def make_trained(folder, family):
    model = make_checkpoint(folder, family, published=True)
    tokenizer = open_source(folder, "tiny").tokenizer
    prompt = tokenizer.encode(tokenizer.render_chat(QUESTION))
    reply = [*tokenizer.encode(ANSWER), tokenizer.backend.token_to_id(END_OF_TURN[family])]
    ids = torch.tensor([prompt + reply])
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3, fused=True)
    for _ in range(20):
        logits = model(ids[:, :-1], logits_to_keep=len(reply)).logits[0]
        torch.nn.functional.cross_entropy(logits, torch.tensor(reply)).backward()
        optimizer.step()
        optimizer.zero_grad()
    save_weights(folder, model, pickled=family in ("llama2", "aquila", "chatglm3"))
