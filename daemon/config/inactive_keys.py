"""Every key that the config knows, including TabbyAPI's old and ignored ones, and suggestions for typos."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from loaders.setting_types import is_word, read_switch, read_whole_number

Reader = Callable[[object], object]


@dataclass(frozen=True)
class IgnoredKey:
    """A TabbyAPI key that gpuloom does not act on. To implement one, move it from here to the schema."""

    instead: str  # What gpuloom does instead.
    # Invalid values raise ValueError already, so that implementing the key later breaks no file that loads.
    read: Reader = lambda value: value
    # These values ask for what gpuloom does anyway, so they get no warning.
    honoured: tuple[object, ...] = ()


def _switch(instead: str, honoured: bool = False) -> IgnoredKey:
    return IgnoredKey(instead, read_switch, (honoured,))


def _one_of(*words: str) -> Reader:
    def read(value: object) -> str:
        if not is_word(value, *words):
            raise ValueError(f"write one of {', '.join(words)}")
        return str(value).strip().lower()

    return read


_NO_HEADER = "only the start and end tokens are taken out of a reply"
_NO_SEQLOG = "logs go to the console only"
_OWN_ALLOCATOR = "torch's own allocator is used"

INACTIVE_KEYS: Mapping[str, IgnoredKey] = {
    "network.disable_fetch_requests": _switch("no URL in a request is ever fetched", True),
    "network.reasoning_suppress_header": IgnoredKey(_NO_HEADER),
    "model.backend": IgnoredKey("gpuloom's own engine runs the model"),
    "model.output_chunking": _switch("KV cache blocks are allocated as the output grows", True),
    "model.disable_output_chunking": _switch("KV cache blocks are allocated as the output grows"),
    "model.tensor_parallel_backend": IgnoredKey("the transport is automatic", _one_of("native", "nccl")),
    "model.cpu_moe_offload_layers": IgnoredKey("no layer is offloaded", read_whole_number, (0,)),
    "model.vision": _switch("images are not read"),
    "model.reasoning_suppress_header": IgnoredKey(_NO_HEADER),
    "model.harmony": _switch("channels are not parsed"),
    "model.muse_glimmer": _switch("channels are not parsed"),
    "model.no_flash_attention": _switch("the attention kernel is chosen to suit the card"),
    "model.fasttensors": _switch("there is one loader, which streams weights"),
    "model.low_mem": _switch("there is one loader, which streams weights"),
    "draft_model.draft_gpu_split": IgnoredKey(
        "the whole draft model runs on each replica's last pipeline stage", honoured=([], "auto")
    ),
    "memory.sysmem_recurrent_cache": IgnoredKey("no cache is kept in host memory", read_whole_number, (0,)),
    "memory.sysmem_kv_cache": IgnoredKey("no cache is kept in host memory", read_whole_number, (0,)),
    "memory.cuda_malloc_async": _switch(_OWN_ALLOCATOR),
    "developer.unsafe_launch": _switch("no start-up check is skipped"),
    "developer.uvloop": IgnoredKey("the event loop is not a setting", read_switch),
    "developer.seqlog": _switch(_NO_SEQLOG),
    "developer.seqlog_server_url": IgnoredKey(_NO_SEQLOG),
    "developer.seqlog_api_key": IgnoredKey(_NO_SEQLOG),
}
