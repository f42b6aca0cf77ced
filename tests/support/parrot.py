"""An engine with no model: it says the last message back, a byte at a time, and stops."""

from dataclasses import replace

import numpy as np

from converters.running.codec import Special, TextCodec
from pipelines.serving.replies import Speaker
from tests.support.checkpoints import CHATML

START, END = 256, 257


class Parrot:
    device, continues, longest, cache_bytes_per_token = "cpu", True, 0, 0

    def __init__(self, context, template, before_step):
        self.context, self.before_step, self.ids, self.steps = context, before_step, [], 0
        self.short_context = context
        specials = {"<|im_start|>": START, "<|im_end|>": END}
        self.codec = TextCodec(
            encode_plain=lambda text: list(text.encode()),
            pieces=[bytes([byte]) for byte in range(256)] + [b"", b""],
            specials={text: Special(token, False, False) for text, token in specials.items()},
            prefix=[],
            stops={END},
            template=template,
            bos="",
            eos="<|im_end|>",
        )

    def rewind(self, length):
        del self.ids[length:]

    def reserve(self, context):
        self.context = self.short_context = context
        self.rewind(0)

    def read(self, ids):
        self.before_step()
        self.ids, self.steps = self.ids + list(ids), self.steps + 1
        assert len(self.ids) <= self.context
        turns = "".join(map(chr, self.ids)).split(chr(START))
        token = ord("x")
        if len(turns) > 2:
            heard, said = (turn.partition("\n")[2] for turn in turns[-2:])
            token = ord(heard[min(len(said), len(heard) - 1)])
        return 100 * np.eye(258, dtype=np.float32)[token]


def parrot(context=512, template=CHATML, before_step=lambda: None, longest=0):
    engine = Parrot(context, template, before_step)
    engine.longest = longest
    return Speaker(engine, engine.codec)


class Actor(Parrot):
    """It says its `line`, and where it may not, any token, shorter replies being likelier."""

    MARKS = (
        "[TOOL_CALLS]",
        "<|tool_call|>",
        "<|python_tag|>",
        "[ARGS]",
    )  # special, as in their families

    def __init__(self, template, line):
        super().__init__(8192, template, None)
        self.line, self.random, self.prompt = line, np.random.default_rng(0), ""
        pieces = [*self.codec.pieces, b"<think>", b"\n</parameter>\n", *[b""] * len(self.MARKS)]
        marks = {mark: Special(260 + i, False, False) for i, mark in enumerate(self.MARKS)}
        self.codec = replace(self.codec, pieces=pieces, specials=self.codec.specials | marks)
        self.spellings = [piece.decode("latin-1") for piece in pieces[:260]] + list(self.MARKS)
        self.spellings[START], self.spellings[END] = "<|im_start|>", "<|im_end|>"

    def rewind(self, length):
        super().rewind(length)
        self.said = None

    def read(self, ids):
        self.ids += ids
        if self.said is None or len(ids) > 1:
            self.said, self.prompt = "", "".join(self.spellings[token] for token in self.ids)
        else:
            self.said += self.spellings[ids[0]]
        logits = self.random.normal(size=len(self.spellings)).astype(np.float32)
        logits[[*b'"]},', 259]] += 2.5
        logits[258] -= 20  # a thought of its own would never end
        rest = (self.line + "<|im_end|>").removeprefix(self.said)
        fitting = [token for token, text in enumerate(self.spellings) if rest.startswith(text)]
        logits[fitting[-1]] += 100 * self.line.startswith(self.said)
        return logits


def actor(line, template=CHATML):
    engine = Actor(template, line)
    return Speaker(engine, engine.codec)
