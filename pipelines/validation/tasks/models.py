"""An artifact, or the source, as a model for lm-evaluation-harness. Both read text alike."""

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
from converters.running.codec import Special, TextCodec, render, spelled_ids, text_ids
from converters.running.engine import EngineOptions
from converters.tokenizer.template import Messages
from pipelines.validation.samples import GREEDY
from quantizers.model.forward import final_states, logits
from quantizers.model.sampling import sample, sampling_batches

Ids = tuple[int, ...]
# The source's weights are read once for so many tokens.
BATCH_TOKENS = 16384


class Harnessed(TemplateLM):
    def __init__(self, codec: TextCodec, context: int, name: str) -> None:
        super().__init__()
        self.codec, self.max_length, self.name = codec, context, name

    @abstractmethod
    def last_logits(self, wanted: dict[Ids, int]) -> Iterator[tuple[Ids, Tensor]]:
        """Of each sequence, at so many of its last positions."""

    @abstractmethod
    def greedy(self, prompts: Sequence[tuple[Ids, int]]) -> Iterator[Iterator[int]]:
        """For each prompt, up to so many ids."""

    @property
    def eot_token_id(self) -> int:
        return spelled_ids(self.codec, self.codec.eos)[-1]

    @property
    def prefix_token_id(self) -> int:
        return spelled_ids(self.codec, self.codec.bos or self.codec.eos)[-1]

    @property
    def tokenizer_name(self) -> str:
        return self.name

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        encode = spelled_ids if add_special_tokens is False else text_ids
        return encode(self.codec, string)

    def apply_chat_template(
        self, chat_history: Messages, add_generation_prompt: bool = True
    ) -> str:
        text = render(self.codec, chat_history, prompted=add_generation_prompt)
        last = chat_history[-1]["content"].strip()
        # Without the prompt, the model is to go on with the last message.
        return text if add_generation_prompt else text[: text.rindex(last) + len(last)]

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], **_: Any
    ) -> list[tuple[float, bool]]:
        """Choices of one token share their input, which is then read once."""
        readers, results = defaultdict(list), [(0.0, True)] * len(requests)
        for index, (_key, context, answer) in enumerate(requests):
            if answer := answer[-self.max_length :]:
                ids = tuple([*context, *answer][-self.max_length - 1 : -1])
                readers[ids].append((index, torch.tensor(answer)))
        wanted = {ids: max(len(answer) for _, answer in each) for ids, each in readers.items()}
        for ids, found in self.last_logits(wanted):
            logprobs = found.log_softmax(-1)
            for index, tokens in readers[ids]:
                own = logprobs[-len(tokens) :]
                total = own.gather(1, tokens[:, None]).sum()
                results[index] = float(total), own.argmax(-1).equal(tokens)
        return results

    def loglikelihood_rolling(
        self, requests: Sequence[Any], disable_tqdm: bool = False
    ) -> list[float]:
        totals = []
        for (text,) in (request.args for request in requests):
            ids, first = self.tok_encode(text), self.prefix_token_id
            sequences = get_rolling_token_windows(ids, first, self.max_length, context_len=1)
            pairs = map(make_disjoint_window, sequences)
            found = self._loglikelihood_tokens([(None, before, new) for before, new in pairs])
            totals.append(sum(logprob for logprob, _ in found))
        return totals

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        prompts, endings = [], []
        for text, given in (request.args for request in requests):
            options = normalize_gen_kwargs(given)
            if options["do_sample"]:
                raise InputError(
                    "The task samples its replies, and only greedy ones are made here."
                )
            most = min(options["max_gen_toks"], self.max_length // 2)
            prompts.append((tuple(self.tok_encode(text)[most - self.max_length :]), most))
            endings.append([word.encode() for word in options["until"] if word])
        return list(map(self._until, self.greedy(prompts), endings))

    def _until(self, ids: Iterator[int], endings: Sequence[bytes]) -> str:
        text = b""
        for token in takewhile(lambda token: token not in self.codec.stops, ids):
            text += self.codec.pieces[token]
            if found := [at for word in endings if (at := text.find(word)) >= 0]:
                return text[: min(found)].decode(errors="replace")
        return text.decode(errors="replace")


class ArtifactModel(Harnessed):
    def __init__(self, artifact: Artifact, options: EngineOptions) -> None:
        self.engine = artifact.format.engine(artifact.path, options)
        super().__init__(self.engine.codec(), self.engine.context, artifact.path.name)

    def last_logits(self, wanted: dict[Ids, int]) -> Iterator[tuple[Ids, Tensor]]:
        return ((ids, torch.from_numpy(self.engine.start(ids)[-n:])) for ids, n in wanted.items())

    def greedy(self, prompts: Sequence[tuple[Ids, int]]) -> Iterator[Iterator[int]]:
        return (self._reply(*prompt) for prompt in prompts)

    def _reply(self, unread: Ids, most: int) -> Iterator[int]:
        self.engine.rewind(0)
        for _ in range(most):
            unread = (int(self.engine.read(unread)[: len(self.codec.pieces)].argmax()),)
            yield unread[0]


class SourceModel(Harnessed):
    """In float32, a block at a time."""

    def __init__(self, source: Source, context: int) -> None:
        self.source, tokenizer = source, source.tokenizer
        bos, eos = map(tokenizer.spelling, (tokenizer.bos, tokenizer.stops[0]))
        specials: dict[str, Special] = {}  # the source's tokenizer finds them by itself
        words = (tokenizer.encode, tokenizer.pieces, specials, tokenizer.prefix, tokenizer.stops)
        super().__init__(TextCodec(*words, tokenizer.template, bos, eos), context, source.name)

    def last_logits(self, wanted: dict[Ids, int]) -> Iterator[tuple[Ids, Tensor]]:
        decoder, weights = self.source.decoder, self.source.weight
        unread = sorted(wanted, key=len, reverse=True)
        while unread:
            longest = len(unread[0])
            count = max(1, BATCH_TOKENS // longest)
            batch, unread = unread[:count], unread[count:]
            padded = torch.tensor([[*ids, *[0] * (longest - len(ids))] for ids in batch])
            states = final_states(decoder, weights, padded, lambda: None)
            for ids, own in zip(batch, states, strict=True):
                yield ids, logits(decoder, weights, own[len(ids) - wanted[ids] : len(ids)])

    def greedy(self, prompts: Sequence[tuple[Ids, int]]) -> Iterator[Iterator[int]]:
        source, random = self.source, torch.Generator().manual_seed(0)
        length = max((len(ids) + most for ids, most in prompts), default=1)
        for batch in sampling_batches(source.decoder, len(prompts), length, torch.float32):
            openers = [(list(ids), GREEDY) for ids, _ in prompts[batch]]
            how = (length, source.tokenizer.size, random, torch.float32, lambda: None)
            rows = sample(source.decoder, source.weight, openers, *how).tolist()
            for (ids, most), row in zip(prompts[batch], rows, strict=True):
                yield iter(row[len(ids) :][:most])
