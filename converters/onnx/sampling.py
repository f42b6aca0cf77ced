"""The source's sampling settings, under the keys of genai_config.json's `search`."""

from converters.checkpoint.sampling import Sampling, generation_keys


def search_keys(sampling: Sampling) -> dict[str, float]:
    """The engine has no min_p."""
    return {key: value for key, value in generation_keys(sampling).items() if key != "min_p"}
