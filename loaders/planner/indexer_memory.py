"""The scratch memory of sparse attention: the indexer's scores, its selection, and partial results."""

from loaders.models.mixers import Attention, Mixer
from loaders.models.shard import Shard

MAX_SPARSE_PARTIALS = 256  # Each is one token's result for a part of its keys.

_SCORE_ELEMENTS = 2**23  # They fit in the L2 cache of a large GPU.


def index_score_tokens(num_tokens: int, num_groups: int) -> int:
    """Returns for how many tokens the scores exist at one time."""
    return min(num_tokens, max(1, _SCORE_ELEMENTS // num_groups))


def sparse_scratch_bytes(
    mixer: Mixer | None, shard: Shard, tokens: int, max_seq_len: int, itemsize: int
) -> int:
    """What the kernels hold beside the projection and the output of dense attention."""
    if not (isinstance(mixer, Attention) and (indexer := mixer.indexer)):
        return 0
    groups = max_seq_len // indexer.group_tokens + 16
    scores = min(tokens * groups, max(groups, _SCORE_ELEMENTS))
    partials = MAX_SPARSE_PARTIALS * mixer.heads(shard).size * (mixer.head_dim + 1)
    token_bytes = (2 * indexer.num_heads + 1) * indexer.head_dim * itemsize + 4 * (indexer.top_groups + 5)
    return tokens * token_bytes + 4 * max(scores, partials)
