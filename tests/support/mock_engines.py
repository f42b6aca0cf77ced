"""These mock engines have no model. Their tokens are bytes, and their replies are predictable."""

from dataclasses import replace

import numpy as np

from converters.runtime.codec import Special, TextCodec
from pipelines.serving.replies import TextGenerator
from tests.support.checkpoints import CHATML

IM_START, IM_END = 256, 257


class EchoEngine:
    """It repeats the last message, one byte per token, and stops. It answers raw text with x."""

    device = "cpu"
    continues = True
    cache_bytes_per_token = 0

    def __init__(self, context, template, before_step=lambda: None, max_context=0):
        self.context = self.short_context = context
        self.max_context = max_context
        self.before_step = before_step
        self.ids, self.steps = [], 0
        specials = {"<|im_start|>": IM_START, "<|im_end|>": IM_END}
        self.codec = TextCodec(
            encode_plain=lambda text: list(text.encode()),
            pieces=[bytes([byte]) for byte in range(256)] + [b"", b""],
            specials={text: Special(token, False, False) for text, token in specials.items()},
            prefix=[],
            stops={IM_END},
            template=template,
            bos="",
            eos="<|im_end|>",
        )

    def rewind(self, length):
        del self.ids[length:]

    def reserve(self, context):
        self.context = self.short_context = context
        self.rewind(0)

    def eval(self, ids):
        self.before_step()
        self.ids += ids
        self.steps += 1
        assert len(self.ids) <= self.context
        turns = "".join(map(chr, self.ids)).split(chr(IM_START))
        token = ord("x")
        if len(turns) > 2:
            message, reply = (turn.partition("\n")[2] for turn in turns[-2:])
            token = ord(message[min(len(reply), len(message) - 1)])
        return 100 * np.eye(258, dtype=np.float32)[token]


def echo_generator(context=512, template=CHATML, **options):
    engine = EchoEngine(context, template, **options)
    return TextGenerator(engine, engine.codec)


class ScriptedEngine(EchoEngine):
    """It generates its `script`. If a grammar forbids that, it generates random tokens instead.

    Those favour tokens that close a value, so that the completion ends soon.
    """

    THINK_ID, CLOSE_PARAMETER_ID, FIRST_TOOL_ID = 258, 259, 260
    # These are special tokens in the families that use them.
    TOOL_TOKENS = ("[TOOL_CALLS]", "<|tool_call|>", "<|python_tag|>", "[ARGS]")

    def __init__(self, template, script):
        super().__init__(8192, template)
        self.script = script
        self.prompt = ""
        self.rng = np.random.default_rng(0)
        plain = [*self.codec.pieces, b"<think>", b"\n</parameter>\n"]
        numbered = enumerate(self.TOOL_TOKENS, self.FIRST_TOOL_ID)
        specials = {text: Special(token, False, False) for token, text in numbered}
        token_bytes = plain + [b""] * len(specials)
        self.codec = replace(
            self.codec, pieces=token_bytes, specials=self.codec.specials | specials
        )
        self.strings = [data.decode("latin-1") for data in plain] + list(self.TOOL_TOKENS)
        self.strings[IM_START], self.strings[IM_END] = "<|im_start|>", "<|im_end|>"

    def rewind(self, length):
        super().rewind(length)
        self.generated = None

    def eval(self, ids):
        self.ids += ids
        if self.generated is None or len(ids) > 1:
            self.generated = ""
            self.prompt = "".join(self.strings[token] for token in self.ids)
        else:
            self.generated += self.strings[ids[0]]
        logits = self.rng.normal(size=len(self.strings)).astype(np.float32)
        logits[[*b'"]},', self.CLOSE_PARAMETER_ID]] += 2.5
        logits[self.THINK_ID] -= 20  # random reasoning would never end
        if self.script.startswith(self.generated):
            rest = (self.script + "<|im_end|>").removeprefix(self.generated)
            matching = [token for token, text in enumerate(self.strings) if rest.startswith(text)]
            logits[matching[-1]] += 100
        return logits


def scripted_generator(script, template=CHATML):
    engine = ScriptedEngine(template, script)
    return TextGenerator(engine, engine.codec)
