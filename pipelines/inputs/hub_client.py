"""What huggingface_hub raises and returns is httpx's and, from its version 2, httpx2's."""

from importlib import import_module

from huggingface_hub.errors import HTTPError, Response

TransportError: type[Exception] = import_module(HTTPError.__module__).TransportError

__all__ = ["HTTPError", "Response", "TransportError"]
