"""This module wraps an artifact, or the source, as a model for lm-evaluation-harness."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any

import torch
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from torch import Tensor

from converters.checkpoint.source import Source
from converters.errors import InputError
from converters.registry import Artifact
from converters.runtime.codec import TextCodec, encode_with_specials, render, text_ids
from converters.runtime.engine import EngineOptions
from converters.tokenizer.template import Messages
from pipelines.validation.samples import GREEDY_TEMPERATURE
from quantizers.model.forward import final_states, logits
from quantizers.model.sampling import sample, sampling_batches

Ids = tuple[int, ...]
# The source's weights are read once for this many tokens.
BATCH_TOKENS = 16384


class HarnessModel(TemplateLM):
    """Both models share this base, so that they tokenize and score in the same way."""

    def __init__(self, codec: TextCodec, context: int, name: str) -> None:
        super().__init__()
        self.codec, self.max_length, self.name = codec, context, name

    @abstractmethod
    def last_logits(self, counts: dict[Ids, int]) -> Iterator[tuple[Ids, Tensor]]:
        """Yield each sequence with its last logits. `counts` says how many it needs."""

    @abstractmethod
    def greedy(self, prompts: Sequence[tuple[Ids, int]]) -> Iterator[Iterator[int]]:
        """Yield the reply to each prompt, which comes with the maximum length of that reply."""

    @property
    def eot_token_id(self) -> int:
        return encode_with_specials(self.codec, self.codec.eos)[-1]

    @property
    def prefix_token_id(self) -> int:
        return encode_with_specials(self.codec, self.codec.bos or self.codec.eos)[-1]

    @property
    def tokenizer_name(self) -> str:
        return self.name

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        encode = encode_with_specials if add_special_tokens is False else text_ids
        return encode(self.codec, string)

    def apply_chat_template(
        self, chat_history: Messages, add_generation_prompt: bool = True
    ) -> str:
        text = render(self.codec, chat_history, prompted=add_generation_prompt)
        last = chat_history[-1]["content"].strip()
        # Without the generation prompt, the model continues the last message.
        return text if add_generation_prompt else text[: text.rindex(last) + len(last)]

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], **_: Any
    ) -> list[tuple[float, bool]]:
        """Score each continuation. Requests with the same input ids share one forward pass."""
        by_input, results = defaultdict(list), [(0.0, True)] * len(requests)
        for index, (_key, context, answer) in enumerate(requests):
            if answer := answer[-self.max_length :]:
                ids = tuple([*context, *answer][-self.max_length - 1 : -1])
                by_input[ids].append((index, torch.tensor(answer)))
        counts = {ids: max(len(answer) for _, answer in each) for ids, each in by_input.items()}
        for ids, last in self.last_logits(counts):
            logprobs = last.log_softmax(-1)
            for index, tokens in by_input[ids]:
                rows = logprobs[-len(tokens) :]
                total = rows.gather(1, tokens[:, None]).sum()
                results[index] = float(total), rows.argmax(-1).equal(tokens)
        return results

    def loglikelihood_rolling(
        self, requests: Sequence[Any], disable_tqdm: bool = False
    ) -> list[float]:
        totals = []
        for (text,) in (request.args for request in requests):
            ids, first = self.tok_encode(text), self.prefix_token_id
            sequences = get_rolling_token_windows(ids, first, self.max_length, context_len=1)
            pairs = map(make_disjoint_window, sequences)
            scores = self._loglikelihood_tokens([(None, before, new) for before, new in pairs])
            totals.append(sum(logprob for logprob, _ in scores))
        return totals

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        prompts, stop_words = [], []
        for text, kwargs in (request.args for request in requests):
            options = normalize_gen_kwargs(kwargs)
            if options["do_sample"]:
                raise InputError("The task samples its replies; only greedy decoding is supported.")
            limit = min(options["max_gen_toks"], self.max_length // 2)
            prompts.append((tuple(self.tok_encode(text)[limit - self.max_length :]), limit))
            stop_words.append([word.encode() for word in options["until"] if word])
        return list(map(self._decode_until, self.greedy(prompts), stop_words))

    def _decode_until(self, ids: Iterator[int], stop_words: Sequence[bytes]) -> str:
        text = b""
        for token in takewhile(lambda token: token not in self.codec.stops, ids):
            text += self.codec.pieces[token]
            if starts := [text.find(word) for word in stop_words if word in text]:
                return text[: min(starts)].decode(errors="replace")
        return text.decode(errors="replace")


class ArtifactModel(HarnessModel):
    def __init__(self, artifact: Artifact, options: EngineOptions) -> None:
        self.engine = artifact.format.engine(artifact.path, options)
        super().__init__(self.engine.codec(), self.engine.context, artifact.path.name)

    def last_logits(self, counts: dict[Ids, int]) -> Iterator[tuple[Ids, Tensor]]:
        return ((ids, torch.from_numpy(self.engine.score(ids)[-n:])) for ids, n in counts.items())

    def greedy(self, prompts: Sequence[tuple[Ids, int]]) -> Iterator[Iterator[int]]:
        return (self._reply(*prompt) for prompt in prompts)

    def _reply(self, new_ids: Ids, limit: int) -> Iterator[int]:
        self.engine.rewind(0)
        for _ in range(limit):
            new_ids = (int(self.engine.eval(new_ids)[: len(self.codec.pieces)].argmax()),)
            yield new_ids[0]


class SourceModel(HarnessModel):
    """This computes the source in float32 one block at a time."""

    def __init__(self, source: Source, context: int) -> None:
        self.source, tokenizer = source, source.tokenizer
        pieces, prefix, stops = tokenizer.token_bytes, tokenizer.prefix, tokenizer.stops
        bos, eos = map(tokenizer.token_string, (tokenizer.bos, stops[0]))
        # No special tokens are listed, since the source's tokenizer finds them by itself.
        codec = TextCodec(tokenizer.encode, pieces, {}, prefix, stops, tokenizer.template, bos, eos)
        super().__init__(codec, context, source.name)

    def last_logits(self, counts: dict[Ids, int]) -> Iterator[tuple[Ids, Tensor]]:
        decoder, weights = self.source.decoder, self.source.weight
        pending = sorted(counts, key=len, reverse=True)
        while pending:
            longest = len(pending[0])
            size = max(1, BATCH_TOKENS // longest)
            batch, pending = pending[:size], pending[size:]
            padded = torch.tensor([[*ids, *[0] * (longest - len(ids))] for ids in batch])
            states = final_states(decoder, weights, padded, lambda: None)
            for ids, hidden in zip(batch, states, strict=True):
                yield ids, logits(decoder, weights, hidden[len(ids) - counts[ids] : len(ids)])

    def greedy(self, prompts: Sequence[tuple[Ids, int]]) -> Iterator[Iterator[int]]:
        decoder, weights, size = self.source.decoder, self.source.weight, self.source.tokenizer.size
        random, dtype = torch.Generator().manual_seed(0), torch.float32
        length = max((len(ids) + limit for ids, limit in prompts), default=1)
        for batch in sampling_batches(decoder, len(prompts), length, dtype):
            starts = [(list(ids), GREEDY_TEMPERATURE) for ids, _ in prompts[batch]]
            rows = sample(decoder, weights, starts, length, size, random, dtype, lambda: None)
            for (ids, limit), row in zip(prompts[batch], rows.tolist(), strict=True):
                yield iter(row[len(ids) :][:limit])
