"""An engine with no model: it says the last message back, a byte at a time, and stops."""

import numpy as np

from converters.running.codec import Special, TextCodec
from pipelines.talk.replies import Speaker
from tests.support.checkpoints import CHATML

START, END = 256, 257


class Parrot:
    device, continues = "cpu", True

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


def parrot(context=512, template=CHATML, before_step=lambda: None):
    engine = Parrot(context, template, before_step)
    return Speaker(engine, engine.codec)
