"""Check that the optional dependencies (pip extras) of a feature are installed."""

from importlib.util import find_spec

from converters.errors import InputError

# The modules of each extra in pyproject.toml. Several packages provide onnxruntime_genai.
EXTRAS = {
    "gguf": ("llama_cpp",),
    "onnx": ("onnx", "onnxruntime", "onnxruntime_genai"),
    "openvino": ("openvino", "openvino_genai", "openvino_tokenizers", "transformers"),
    "nncf": ("nncf",),
    "serve": ("fastapi", "llguidance", "uvicorn"),
    "tasks": ("lm_eval",),
    "ray": ("ray",),
}


def require(feature: str, *extras: str) -> None:
    """Raise an error that gives the `pip` command if one of the extras is not installed."""
    if missing := [name for name in extras if not all(map(find_spec, EXTRAS[name]))]:
        raise InputError(
            f'{feature} needs more packages. Run: pip install "quantkiln[{",".join(missing)}]"'
        )
