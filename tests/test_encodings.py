"""Windows uses cp1252 unless it is told otherwise, so all our code names an encoding."""

import ast

from tests.support.checkpoints import ROOT

PACKAGES = ("benchmarks", "converters", "pipelines", "quantizers", "fixtures", "tests")


def uses_the_locale(call):
    keywords = {keyword.arg: keyword.value for keyword in call.keywords}
    if "encoding" in keywords:
        return False
    if isinstance(text := keywords.get("text"), ast.Constant) and text.value is True:
        return True
    method = call.func.attr if isinstance(call.func, ast.Attribute) else None
    if method == "open" and all(isinstance(arg, ast.Constant) for arg in call.args):
        return not any("b" in arg.value for arg in call.args)
    return (method, len(call.args)) in (("read_text", 0), ("write_text", 1))


def test_no_text_is_read_or_written_in_the_locales_encoding():
    offenders = [
        f"{path.relative_to(ROOT)}:{node.lineno}"
        for package in PACKAGES
        for path in (ROOT / package).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Call) and uses_the_locale(node)
    ]
    assert offenders == []
