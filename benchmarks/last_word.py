"""This is a task for lm-eval that needs no download: to predict the last word of a passage.

It has the form of LAMBADA (arXiv 1606.06031), but its passages are cut from Wikipedia by a rule.
The word is a name that the passage has already used, so the answer lies in the context.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path

import yaml

from converters.files import read_text

NAME = "last_word"
MIN_WORDS, MAX_WORDS = 30, 60


def questions(text: str) -> Iterator[dict[str, str]]:
    """Cut each paragraph at the first name that it repeats, and that starts no sentence."""
    for words in (line.split() for line in text.splitlines()):
        for index, word in enumerate(words[MIN_WORDS:MAX_WORDS], MIN_WORDS):
            is_name = re.fullmatch("[A-Z][a-z]{3,}", word) and words[index - 1].islower()
            if is_name and word in words[:index]:
                yield {"passage": " ".join(words[:index]), "word": word}
                break


def write_task(text: Path, folder: Path) -> Path:
    """Write the task's data and its definition, and return the path of that."""
    folder.mkdir(parents=True, exist_ok=True)
    data, path = folder.resolve() / f"{NAME}.json", folder / f"{NAME}.yaml"
    data.write_text(json.dumps(list(questions(read_text(text)))), "utf-8")
    definition = {
        "task": NAME,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}},
        "test_split": "test",
        "output_type": "loglikelihood",
        "doc_to_text": "{{passage}}",
        "doc_to_target": " {{word}}",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    path.write_text(yaml.safe_dump(definition), "utf-8")
    return path
