"""A whole format in one file, whose engine is our own forward pass.

`model.toy` is a pickle of the model's description, and `weights.bin` has its packed tensors.
"""

from dataclasses import replace
from math import prod

import torch

from converters.converter import Converter
from converters.export.plan import Choices, FilePlan, vector_elements
from converters.format import Format
from converters.readback.contents import Contents, plain_tensor
from converters.readback.header import HeaderField
from converters.runtime.engine import Engine
from converters.target import Target
from quantizers.model.forward import final_states, logits
from quantizers.qtypes.packing import flattened, unflattened
from quantizers.qtypes.qtype import integer_qtype

FILE, WEIGHTS = "model.toy", "weights.bin"
BITS = {"three": 3, "four": 4, "five": 5, "six": 6, "eight": 8}


class ToyTarget(Target):
    types = tuple(BITS)

    flavour: str = "plain"


class ToyConverter(Converter):
    features = ("ShortConv", "ShortConv by block", "shares_input by block")

    def plan(self, source, target, extra_inputs):
        matrices = source.decoder.matrices()
        if target.type:
            qtypes = dict.fromkeys(matrices, integer_qtype(BITS[target.type], 32))
            size = 4 * source.decoder.parameters
            return FilePlan(qtypes, types=self.types(qtypes), size_range=(size, size))
        # A group of 32 weights has a float16 scale.
        options = {
            (name,): {integer_qtype(b, 32): prod(shape) // 32 * (4 * b + 2) for b in BITS.values()}
            for name, shape in matrices.items()
        }
        return FilePlan({}, choices=Choices(options, 4 * vector_elements(source.decoder)))

    def types(self, qtypes):
        return {name: self.type_name(qtype) for name, qtype in qtypes.items()}

    def write(self, export):
        decoder = export.source.decoder
        flat = flattened({name: export.tensors(name) for name in decoder.shapes()})
        flat = {key: t if ":" in key else t.float() for key, t in flat.items()}
        data = b"".join(tensor.numpy().tobytes() for tensor in flat.values())
        export.path.with_name(WEIGHTS).write_bytes(data)
        layout = {key: (tensor.dtype, tensor.shape) for key, tensor in flat.items()}
        torch.save((decoder, export.source.tokenizer, dict(export.qtypes), layout), export.path)
        return {"tensors": self.types(export.qtypes), "taste": export.target.flavour}

    def contents(self, path, source):
        decoder, _, qtypes, values = load(path)
        tensors = {name: plain_tensor(tensor.numpy()) for name, tensor in values.items()}
        tensors |= {name: replace(tensors[name], bits=qt.bits) for name, qt in qtypes.items()}
        fields = [HeaderField("blocks", decoder.blocks, source.decoder.blocks)]
        return Contents({"head": tensors[decoder.head], **tensors}, fields, decoder.context)

    def notes(self, record):
        return [f"it tastes {record['taste']}"] if "taste" in record else []


def load(path):
    """Return a file's decoder, tokenizer, quantization types and dequantized tensors."""
    decoder, tokenizer, qtypes, layout = torch.load(path, weights_only=False)
    flat = {}
    with path.with_name(WEIGHTS).open("rb") as file:
        for key, (dtype, shape) in layout.items():
            flat[key] = torch.empty(shape, dtype=dtype)
            file.readinto(flat[key].numpy().data)
    values = {name: flat[name] for name in decoder.shapes() if name not in qtypes}
    values |= {name: unflattened(flat, name, qt).dequantize() for name, qt in qtypes.items()}
    return decoder, tokenizer, qtypes, values


class ToyEngine(Engine):
    def __init__(self, path, options):
        self.decoder, self.tokenizer, _, self.values = load(path)
        self.context, self.device, self.ids = options.context(self.decoder.context), "cpu", []

    def describe(self):
        return {"name": "toy engine", "version": "1", "device": "cpu", "settings": {}}

    def rewind(self, length):
        del self.ids[length:]

    def score(self, ids):
        self.ids, weights = list(ids), self.values.get
        states = final_states(self.decoder, weights, torch.tensor([ids]), lambda: None)
        return logits(self.decoder, weights, states)[0].numpy()

    def eval(self, ids):
        return self.score([*self.ids, *ids])[-1]

    def stops_on(self, token):
        return token in self.tokenizer.stops

    def native_tokenizer(self):
        return self

    def codec(self):
        raise NotImplementedError("only chat asks for it")

    def encode(self, text):
        return self.tokenizer.encode(text)

    def encode_chat(self, messages, tools=None):
        return self.encode(self.tokenizer.render_chat(messages, tools=tools))

    def prefix(self):
        return list(self.tokenizer.prefix)

    def decode(self, ids):
        return b"".join(self.tokenizer.token_bytes[index] for index in ids).decode(errors="replace")


def is_toy(path):
    return path.name == FILE


def weight_files(path):
    return [path.with_name(WEIGHTS)]


TOY = Format(
    ToyTarget,
    f"{__name__}:ToyConverter",
    f"{__name__}:ToyEngine",
    runs_on="the toy engine",
    key_file=FILE,
    recognises=is_toy,
    weight_files=weight_files,
    file_name=FILE,
    card="Play with {{ record.path }}.\n",
)
