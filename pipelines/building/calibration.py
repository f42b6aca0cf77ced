"""Calibration text that the model writes itself, for recipes that name none.

A narrow text overfits: the file does well on that kind of text and badly on others. So the
samples are opened in many ways. The openers are model-written.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import cycle, islice
from math import ceil
from pathlib import Path

import torch
from torch import Tensor

from converters.converter import Part
from converters.tokenizer.tokenizer import Tokenizer
from pipelines.inputs.model import Model, merged_once
from pipelines.inputs.texts import cut_windows
from pipelines.planning.jobs import Job
from pipelines.planning.plan import Plan
from pipelines.progress import step
from pipelines.store.cached_tensors import resumed
from quantizers.model.sampling import SAMPLE_TOKENS, Opener, sample, sampling_batches

SEED = 0
# Heat varies the words of prose, but makes code and answers fall apart.
COOL, HOT = 0.9, 1.05

PROSE = (
    *("The", "In 19", "When", "She", "According to", "One of the", "Scientists", "I", "A"),
    *("During the war", "If you", "Chapter 1\n", "Although", "We", "Born in", "Last week", "How"),
    *("Theorem.", "After", '"', "The court", "Many people", "Step 1:", "He", "Prices", "This"),
    *("The city of", "Patients", "# ", "It", "The team", "Question:", "Dear", "The album"),
)
CODE = (
    *("import ", "#include <", "function ", "def ", "package ", "class ", "use ", "SELECT "),
    *("const ", "public class ", "#!/bin/", "<!DOCTYPE html>\n", "```python\n", "/**\n * "),
    *('{\n  "', "from "),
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


def calibration_of(plan: Plan, job: Job) -> Callable[[], Tensor] | None:
    """The model's own text is written when it is first needed."""
    given, samples = plan.given_windows, plan.recipe.calibration.samples
    if not job.calibrated:
        return None
    if given is not None:
        return lambda: given
    return partial(own_windows, plan.model, samples, plan.calibration_context)


def own_windows(model: Model, samples: int, context: int) -> Tensor:
    decoder, tokenizer, dtype = model.source.decoder, model.source.tokenizer, model.dtype
    length, size = min(context, SAMPLE_TOKENS), tokenizer.size
    starts = openers(tokenizer, ceil(samples * context / length))
    batches = sampling_batches(decoder, len(starts), length, dtype)

    def write(folder: Path, done: Sequence[Part]) -> Iterator[tuple[int, Part]]:
        random, weights = torch.Generator().manual_seed(SEED), merged_once(model, folder)
        if done:
            random.set_state(done[-1]["random"].clone())
        with step("Writing calibration text", (len(batches) - len(done)) * (length - 1)) as tick:
            for index, batch in enumerate(batches[len(done) :], len(done)):
                ids = sample(decoder, weights, starts[batch], length, size, random, dtype, tick)
                yield index, {"ids": ids, "random": random.get_state()}

    inputs = (model.cache_key, starts, length, size)
    parts = resumed(model.cache, "calibration", inputs, len(batches), write)
    ids = torch.cat([part["ids"] for part in parts]).flatten()
    return cut_windows(ids.tolist(), tokenizer.prefix, samples, context)
