"""Quantkiln turns a Hugging Face model into validated GGUF, ONNX, OpenVINO and PowerInfer files.

This module is the Python API, and the entry point of the `quantkiln` command. Each function raises
`InputError` where its command would exit with status 2.

    manifest = quantkiln.build("smollm2-135m", output="out", only=["q4_0"])

The functions are defined in the package `pipelines`. Many projects have a package of that name, or
one called `converters` or `quantizers`, which then shadows ours. In such a project the name refers
to our package only while one of our functions runs, and calls from several threads take turns.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from threading import Lock
from typing import Any, TypeVar, cast

__all__ = ["InputError", "build", "harness_model", "plan", "publish", "validate"]

_Function = TypeVar("_Function", bound=Callable[..., Any])
_ROOT = Path(__file__).resolve().parent
# The model that `harness_model` returns runs our code later, when the harness calls these.
_LM_METHODS = {"apply_chat_template", "generate_until", "loglikelihood", "loglikelihood_rolling"}


def _is_shadowed(package: str) -> bool:
    spec = find_spec(package)
    return not (spec and spec.origin) or Path(spec.origin).resolve().parent != _ROOT / package


_SHADOWED = set(filter(_is_shadowed, ("converters", "pipelines", "quantizers")))
_own_modules: dict[str, Any] = {}  # our modules under the shadowed names, between calls
_lock = Lock()


def _swap_modules(modules: dict[str, Any]) -> dict[str, Any]:
    """Replace the imported modules under the shadowed names, and return the replaced ones."""
    names = [name for name in list(sys.modules) if name.partition(".")[0] in _SHADOWED]
    replaced = {name: sys.modules.pop(name) for name in names}
    sys.modules.update(modules)
    return replaced


@contextmanager
def _own_packages() -> Iterator[None]:
    """Make the shadowed names refer to our packages, and give them back to the user afterwards."""
    with _lock:
        user_modules = _swap_modules(_own_modules)
        try:
            yield
        finally:
            _own_modules.update(_swap_modules(user_modules))


def _export(function: _Function) -> _Function:
    """Return the function, wrapped to run with our own packages if any of them is shadowed."""

    @wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with _own_packages():
            result = function(*args, **kwargs)
        for name in _LM_METHODS.intersection(dir(result)):
            setattr(result, name, _export(getattr(result, name)))
        return result

    wrapper.__module__ = __name__  # where pickle looks for it
    return cast(_Function, wrapper) if _SHADOWED else function


# Once a package is imported, its modules are found through it, whatever the import path is.
with _own_packages():
    sys.path.insert(0, str(_ROOT))
    import pipelines
    import quantizers  # noqa: F401
    from converters.errors import InputError

    del sys.path[0]

build = _export(pipelines.build)
harness_model = _export(pipelines.harness_model)
plan = _export(pipelines.plan)
publish = _export(pipelines.publish)
validate = _export(pipelines.validate)


def import_own_packages() -> None:
    """Give the shadowed names to our packages for good, in the command or in a child process."""
    sys.modules.update(_own_modules)
    sys.path.append(str(_ROOT))


def main() -> None:
    import_own_packages()
    import_module("pipelines.cli").main()


if __name__ == "__main__":
    main()
