"""Calibration text that the model writes itself, for recipes that name none.

A narrow text overfits: the file does well on that kind of text and badly on others. So the
samples are opened in many ways. The openers are model-written.
"""

from collections.abc import Iterator
from itertools import cycle, islice, takewhile
from math import ceil
from pathlib import Path

import torch
from torch import Tensor

from converters.checkpoint.tokenizer import Tokenizer
from pipelines.cache import entry
from pipelines.cached_tensors import find_tensors, store_tensors
from pipelines.model import Model
from pipelines.progress import step
from pipelines.scratch import scratch_tensor
from pipelines.texts import cut_windows
from quantizers.decoder import Weights
from quantizers.sampling import Opener, sample, sampling_batches

SEED = 0
# Heat varies the words of prose, but makes code and answers fall apart.
COOL, HOT = 0.9, 1.05
SAMPLE_TOKENS = 256

PROSE = (
    *("The", "In 19", "When", "She", "According to", "One of the", "Scientists", "I", "A"),
    *("During the war", "If you", "Chapter 1\n", "Although", "We", "Born in", "Last week", "How"),
    *("Theorem.", "After", '"', "The court", "Many people", "Step 1:", "He", "Prices", "This"),
    *("The city of", "Patients", "# ", "It", "The team", "Question:", "Dear", "The album"),
)
CODE = (
    *("import ", "#include <", "function ", "def ", "package ", "class ", "use ", "SELECT "),
    *(
        "const ",
        "public class ",
        "#!/bin/",
        "<!DOCTYPE html>\n",
        "```python\n",
        "/**\n * ",
        '{\n  "',
    ),
    *("from ",),
)
LANGUAGES = (
    *("我们", "Die", "中国的", "El", "在", "Le", "这个问题", "В", "随着", "私は", "今天", "Il"),
    *("根据", "O", "他说", "한국"),
)
REQUESTS = (
    "Explain how vaccines work.",
    "Write a short story about a storm.",
    "Write a Python function that merges two sorted lists.",
    "What is 17% of 240? Show the steps.",
    "请介绍一下你最喜欢的季节。",
    "Hi! I am bored. Any ideas?",
    "Compare renting a home with buying one.",
    "Draft an email asking for a day off.",
    "Why did the Roman Republic end?",
    "My JavaScript loop prints undefined. Why might that be?",
    "Recommend three books and say why.",
    "¿Cómo se aprende un idioma?",
    "I had an argument with a friend. What should I do?",
    "Write a poem about trains.",
    "怎样才能睡得更好？",
    "What is a derivative?",
)


def openers(tokenizer: Tokenizer, count: int) -> list[Opener]:
    """Of every eight: three prose, two chat, one or two code, one or two in other languages."""

    def plain(texts: tuple[str, ...], temperature: float) -> Iterator[Opener]:
        ids = ([*tokenizer.prefix, *tokenizer.encode(text.rstrip(" "))] for text in texts)
        return cycle((start, temperature) for start in ids)

    prose, code, languages = plain(PROSE, HOT), plain(CODE, COOL), plain(LANGUAGES, HOT)
    chat = prose
    if tokenizer.chats:
        prompts = (tokenizer.chat([{"role": "user", "content": text}]) for text in REQUESTS)
        chat = cycle((tokenizer.encode(prompt), COOL) for prompt in prompts)
    first, second = (
        [prose, chat, code, languages, prose, chat, last, prose] for last in (code, languages)
    )
    return [next(kind) for kind in islice(cycle(first + second), count)]


def own_windows(model: Model, samples: int, context: int) -> Tensor:
    source, dtype = model.source, model.dtype
    length = min(context, SAMPLE_TOKENS)
    starts = openers(source.tokenizer, ceil(samples * context / length))

    batches = sampling_batches(source.decoder, len(starts), length, dtype)
    inputs = (model.cache_key, starts, length, source.tokenizer.size)
    with entry(model.cache, "calibration", inputs) as folder:
        found = (find_tensors(folder, f"batch-{index}") for index in range(len(batches)))
        done = list(filter(None, takewhile(bool, found)))
        if left := batches[len(done) :]:
            random, weights = torch.Generator().manual_seed(SEED), merged_once(model, folder)
            if done:
                random.set_state(done[-1]["random"].clone())
            how = (length, source.tokenizer.size, random, dtype)
            with step("Writing calibration text", len(left) * (length - 1)) as tick:
                for batch in left:
                    ids = sample(source.decoder, weights, starts[batch], *how, tick)
                    result = {"ids": ids, "random": random.get_state()}
                    done.append(store_tensors(folder, f"batch-{len(done)}", result))
    ids = torch.cat([batch["ids"] for batch in done]).flatten()
    return cut_windows(ids.tolist(), source.tokenizer.prefix, samples, context)


def merged_once(model: Model, folder: Path) -> Weights:
    """Sampling reads every matrix for every token, too often to merge an adapter each time."""
    source = model.source
    sizes = [source.tensors[name].numel() for name in source.updates]
    room = scratch_tensor(folder, [sum(sizes)], torch.bfloat16).split(sizes)
    merged = {
        name: part.view_as(source.tensors[name]).copy_(source.weight(name))
        for name, part in zip(source.updates, room, strict=True)
    }
    return lambda name: merged[name].to(model.device) if name in merged else model.on_device(name)
