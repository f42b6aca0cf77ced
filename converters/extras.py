"""The optional parts of an installation."""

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


def require(what: str, *extras: str) -> None:
    if lacking := [name for name in extras if not all(map(find_spec, EXTRAS[name]))]:
        raise InputError(
            f'{what} needs more packages. Run: pip install "quantkiln[{",".join(lacking)}]"'
        )
