"""Derive BPE merges from a ranked list of tokens."""

from collections.abc import Collection

MAX_TOKEN_LENGTH = 1024


def derive_merges(ranked: Collection[str]) -> list[tuple[str, str]]:
    """Return every split of a token into two tokens, in order of rank.

    SentencePiece and tiktoken merge whichever adjacent pair forms the best-ranked token, so each
    such split is a merge with that token's rank.
    """
    if max(map(len, ranked), default=0) > MAX_TOKEN_LENGTH:
        raise ValueError(f"a token has over {MAX_TOKEN_LENGTH} characters")
    vocabulary = set(ranked)
    return [
        (token[:cut], token[cut:])
        for token in ranked
        for cut in range(1, len(token))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
