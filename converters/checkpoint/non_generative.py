"""Reject checkpoints that have a language model's layers but do not generate text."""

import re
from collections.abc import Collection
from pathlib import Path

from converters.checkpoint.adapter_config import ADAPTER_CONFIG
from converters.errors import InputError
from converters.files import read_bounded, read_json
from converters.tokenizer.vocabulary import read_vocabulary

# In this file sentence-transformers lists the modules that follow the model, such as pooling.
MODULES = "modules.json"
EMBEDDING = "an embedding model"
CLASSIFIER = "a classifier, reranker or reward model"
# PPO trains a value head alongside lm_head.
VALUE_HEAD = re.compile(r"(^|\.)(v_head|value_head)\.")
VALUE_HEAD_LEFT_OUT = (
    "The value head that reinforcement learning saved is left out. The files generate text, and "
    "give no rewards."
)
_SCORING_HEAD = re.compile(r"(^|\.)(score|classifier|qa_outputs)\.")
_SCORING_CLASS = re.compile(
    r"For(SequenceClassification|TokenClassification|QuestionAnswering)|(Reward|Critic)\w*"
)
_TASKS = dict.fromkeys(("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS"), CLASSIFIER)
_TASKS["FEATURE_EXTRACTION"] = EMBEDDING
PIPELINE_TAGS = dict.fromkeys(("feature-extraction", "sentence-similarity"), EMBEDDING)
PIPELINE_TAGS["text-ranking"] = "a reranker"


def not_generative(origin: object, task: str, evidence: str) -> InputError:
    """Return the error for a model that does not generate text."""
    return InputError(
        f"{origin} is {task} ({evidence}), and Quantkiln converts only models that generate "
        "text. Use the chat or base model that it was made from, or a tool for this kind of model."
    )


def check_generative_files(folder: Path, origin: object) -> None:
    """Reject a model or adapter whose config files show that it has another task."""
    if (folder / MODULES).is_file():
        task = EMBEDDING if "Pooling" in read_bounded(folder / MODULES) else "a reranker or encoder"
        raise not_generative(origin, task, f"it has the {MODULES} of sentence-transformers")
    classes = str(read_json(folder / "config.json").get("architectures"))
    if match := _SCORING_CLASS.search(classes):
        raise not_generative(origin, CLASSIFIER, f"its class is …{match[0]}")
    task = str(read_json(folder / ADAPTER_CONFIG).get("task_type"))
    if task in _TASKS:
        raise not_generative(origin, f"an adapter for {_TASKS[task]}", f"its task_type is {task}")


def check_generative_tensors(names: Collection[str], origin: Path) -> None:
    if head := next(filter(_SCORING_HEAD.search, names), None):
        raise not_generative(origin, CLASSIFIER, f"it has the head {head:.200}")


def check_headless(names: Collection[str], folder: Path, tied: bool) -> list[str]:
    """Check that a checkpoint without lm_head can generate text, and return warnings."""
    if not tied and any(map(VALUE_HEAD.search, names)):
        raise not_generative(folder, "a reward model or critic", "its only head is a value head")
    if "embed_tokens.weight" not in names:
        return []
    if not tied:
        raise not_generative(folder, EMBEDDING, "AutoModel saved it, which leaves out lm_head")
    path = folder / "tokenizer.json"
    if path.is_file() and read_vocabulary(path).encode("a").special_tokens_mask[-1]:
        evidence = "AutoModel saved it, and its tokenizer ends each text with a token to pool"
        raise not_generative(folder, EMBEDDING, evidence)
    return [
        "The weights were saved by AutoModel, as an embedding model's are. They are converted as a "
        "model that generates text, with the embedding as its head."
    ]
