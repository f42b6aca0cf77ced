"""A checkpoint's templates and patterns are refused once they take too much time or memory."""

from concurrent.futures import ThreadPoolExecutor
from datetime import date

import peft
import pytest
import tokenizers
import torch
from safetensors.torch import save_file

import pipelines
from converters import limits
from converters.checkpoint.shards import Folder
from converters.checkpoint.source import read_source
from converters.checkpoint.tokenizer_files import read_tokenizer
from converters.config import read_config
from converters.families import FAMILIES
from converters.tokenizer.settings import read_settings
from converters.tokenizer.template import render_chat
from converters.tokenizer.tokenizer import GREETING
from fixtures.sources import open_source
from pipelines import InputError
from tests.support.checkpoints import CHATML, edit
from tests.support.engines import FLOAT_TARGETS

ENDLESS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


@pytest.fixture
def short_time_limit(monkeypatch):
    monkeypatch.setattr(limits, "MAX_OVERRUN", 0.3)


def render(template, messages=GREETING):
    return render_chat(template, messages, True, "", "", date.min)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (ENDLESS, "takes over 0.3 s of CPU time"),
        ("{{ 9 ** (9 ** 9) }}", "takes over 0.3 s of CPU time"),
        ("{% if messages[-1].role == 'tool' %}" + ENDLESS + "{% endif %}" + CHATML, "CPU time"),
        ("{{ 'x' * 3000000 }}", "prints 3,000,000 characters"),
        (" " * 300000, "has over 262,144 characters"),
    ],
    ids=["loops", "a power", "only for tools", "long output", "a long template"],
)
def test_plan_refuses_a_template_past_a_limit(
    folder, tmp_path, short_time_limit, template, message
):
    edit(folder / "tokenizer_config.json", chat_template=template)
    with pytest.raises(InputError, match=f"The chat template.* {message}"):
        pipelines.plan({"source": str(folder), "targets": {"t": FLOAT_TARGETS["gguf"]}}, tmp_path)


def test_memory_is_limited_and_the_next_template_still_renders(monkeypatch):
    monkeypatch.setattr(limits, "MAX_MEMORY", 128 << 20)
    allocation = "{% set kept = messages[0].content.center(200000000) %}"
    with pytest.raises(InputError, match="takes over 128 MiB of memory"):
        render(allocation + ENDLESS + "{{ kept[0] }}")
    assert render("{{ messages[0].content }}") == "Hello"


def test_many_slow_renders_add_up(short_time_limit):
    """Each render alone is far below the limit."""
    busy_loop = (
        "import time\nend = time.process_time() + 0.08\nwhile time.process_time() < end: pass"
    )
    with pytest.raises(InputError, match="CPU time"):
        for _ in range(100):
            limits.run_limited("It", "Stop", exec, busy_loop, {})


def test_a_template_may_look_at_every_pair_of_messages(short_time_limit):
    pairs = "{% for a in messages %}{% for b in messages %}{% if a.role == b.content %}!{% endif %}"
    for _ in range(4):
        assert render(pairs + "{% endfor %}{% endfor %}ok", GREETING * 300) == "ok"


def test_threads_get_their_own_prompts_and_long_ones_are_within_the_limits():
    chats = [[{"role": "user", "content": f"{n} " * 200}] * 2000 for n in range(4)]
    with ThreadPoolExecutor(4) as pool:
        prompts = list(pool.map(render, [CHATML] * 4, chats))
    for chat, prompt in zip(chats, prompts, strict=True):
        assert prompt.count(chat[0]["content"]) == 2000


def test_an_adapters_pattern_that_backtracks(tiny, tmp_path, short_time_limit):
    peft.LoraConfig(r=2, rank_pattern={"(.*.*)*x": 2}).save_pretrained(tmp_path)
    module = "base_model.model.model.layers.0.self_attn.q_proj"
    factors = {"lora_A": torch.ones(2, 64), "lora_B": torch.ones(64, 2)}
    named = {f"{module}.{name}.weight": factor for name, factor in factors.items()}
    save_file(named, tmp_path / "adapter_model.safetensors")
    with pytest.raises(InputError, match=r"rank_pattern takes over 0\.3 s"):
        read_source(Folder(tiny), Folder(tmp_path), "tiny", None)


SPLIT = {"type": "Split", "pattern": {"Regex": "(z+)+$"}, "behavior": "Isolated", "invert": False}
BYTES = {"add_prefix_space": False, "trim_offsets": False}
DOUBLE = {"type": "Replace", "pattern": {"String": "e"}, "content": "ee"}


@pytest.mark.parametrize(
    "components",
    [{"pre_tokenizer": SPLIT}, {"normalizer": {"type": "Sequence", "normalizers": [DOUBLE] * 40}}],
    ids=["backtracking", "doubling"],
)
def test_a_tokenizers_components_are_checked_within_the_limits(
    folder, short_time_limit, components
):
    edit(folder / "tokenizer.json", **components)
    with pytest.raises(InputError, match=r"tokenizer\.json.*(takes over|retry-limit)"):
        open_source(folder, "tiny")


def test_a_pattern_that_backtracks_only_on_a_later_text(folder):
    components = [SPLIT | {"pattern": {"Regex": "Dear(z+)+$"}}, {"type": "ByteLevel"} | BYTES]
    edit(folder / "tokenizer.json", pre_tokenizer={"type": "Sequence", "pretokenizers": components})
    with pytest.raises(InputError, match="The tokenizer fails on 'Dearzz"):
        open_source(folder, "tiny").tokenizer.encode("Dear" + "z" * 60 + ".")


def test_added_tokens_are_added_together(folder, monkeypatch):
    """Each call rebuilds the added-token matcher, so one call per token takes quadratic time."""
    calls = []
    for name in ("add_tokens", "add_special_tokens", "get_added_tokens_decoder"):
        method = getattr(tokenizers.Tokenizer, name)
        monkeypatch.setattr(
            tokenizers.Tokenizer, name, lambda *a, method=method: calls.append(1) or method(*a)
        )
    added = {f"<custom_token_{n}>": 500 + n for n in range(28683)}
    settings = read_settings(folder) | {"added_tokens": added}
    settings["additional_special_tokens"] = list(added)
    config, family = read_config(folder), FAMILIES["llama"]
    tokenizer, _ = read_tokenizer([folder], settings, config, family, 30000, None)
    assert [*map(tokenizer.token_string, added.values())] == list(added)
    assert tokenizer.token_bytes[500:] == [b""] * len(added)
    assert len(calls) < 50
