"""Calibration text that the model writes itself, for recipes that name none.

A narrow text overfits: the file does well on that kind of text and badly on others. So the
samples are opened in many ways. The openers are model-written.
"""

from collections.abc import Iterator
from itertools import cycle, islice
from math import ceil
from pathlib import Path

import torch
from torch import Tensor

from converters.checkpoint.tokenizer import Tokenizer
from pipelines.cache import cached_tensors
from pipelines.model import Model
from pipelines.progress import step
from pipelines.texts import cut_windows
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


def own_windows(model: Model, samples: int, context: int, cache: Path) -> Tensor:
    source, dtype = model.source, model.dtype
    length = min(context, SAMPLE_TOKENS)
    starts = openers(source.tokenizer, ceil(samples * context / length))

    def write() -> dict[str, Tensor]:
        random = torch.Generator().manual_seed(SEED)
        batches = sampling_batches(source.decoder, len(starts), length, dtype)
        how = (length, source.tokenizer.size, random, dtype)
        with step("Writing calibration text", len(batches) * (length - 1)) as tick:
            ids = [sample(source.decoder, model.on_device, starts[b], *how, tick) for b in batches]
        return {"ids": torch.cat(ids).flatten()}

    ids = cached_tensors(cache, "calibration", (model.cache_key, starts, length), write)["ids"]
    return cut_windows(ids.tolist(), source.tokenizer.prefix, samples, context)
