"""Aquila and Aquila2 are Llama under another name. Their files have no chat template."""

from converters.families import llama
from converters.families.family import Family

# These templates give the prompts that FlagAI trained these models on.
_SYSTEM = (
    "{% if messages[0]['role'] == 'system' %}{{ messages[0]['content'] }}{% else %}"
    "A chat between a curious human and an artificial intelligence assistant. The assistant "
    "gives helpful, detailed, and polite answers to the human's questions.{% endif %}"
)
_MASKS = ("[MASK]", "[gMASK]", "[sMASK]")


def _turns(user: str, assistant: str, prompt: str) -> str:
    """Build a chat template. In `user` and `assistant`, @ stands for the message's content."""
    content = "' + message['content'] + '"
    return (
        "{% for message in messages %}{% if message['role'] == 'user' %}"
        "{{ '" + user.replace("@", content) + "' }}{% elif message['role'] == 'assistant' %}"
        "{{ '" + assistant.replace("@", content) + "' }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}{{ '" + prompt + "' }}{% endif %}"
    )


AQUILA = Family(
    name="aquila",
    model_type="aquila",
    describe=llama.describe,
    tensors=llama.TENSORS,
    hf_class="Llama",
    plain_type="llama",
    stop_tokens=("</s>",),
    extra_tokens=("<|startofpiece|>", "<|endofpiece|>", "<|LDWANG|>", *_MASKS, "[CLS]", "</s>"),
    templates={
        "aquila-chat": _SYSTEM + _turns("###Human: @", "###Assistant: @", "###Assistant:"),
        "aquila": _SYSTEM + _turns("###Human: @", "###Assistant: @</s>", "###Assistant:"),
        "aquila-legacy": _SYSTEM
        + "{{ '\n\n' }}"
        + _turns("### Human: @\n", "### Assistant: @</s>", "### Assistant: "),
        "aquila-v1": _turns("<|startofpiece|>@<|endofpiece|>", "@</s>", ""),
    },
)
