"""The BPE merges that a ranked list of tokens implies."""

from collections.abc import Collection

LONGEST_TOKEN = 1024


def merges_of(ranked: Collection[str]) -> list[tuple[str, str]]:
    """SentencePiece and tiktoken join the neighbours that make the best token, so each way of
    cutting a token in two is a merge of that token's rank."""
    if max(map(len, ranked), default=0) > LONGEST_TOKEN:
        raise ValueError(f"a token has over {LONGEST_TOKEN} characters")
    known = set(ranked)
    return [
        (token[:cut], token[cut:])
        for token in ranked
        for cut in range(1, len(token))
        if token[:cut] in known and token[cut:] in known
    ]
