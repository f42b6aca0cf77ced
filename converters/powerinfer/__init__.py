"""PowerInfer's sparse GGUF, for ReLU models. It builds on `converters.gguf`."""

MAGIC = b"PWRI"
