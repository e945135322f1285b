"""TabbyAPI's keys that gpuloom does not act on. To make one real, delete its row and add it to the schema."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from loaders.setting_types import is_word, read_switch, read_whole_number

Reader = Callable[[object], object]


@dataclass(frozen=True)
class InactiveKey:
    # What gpuloom does instead.
    instead: str
    # Raises ValueError for a value that could never be right, so that no file breaks when the key is built.
    read: Reader = lambda value: value
    # Values that ask for what gpuloom does anyway, and so need no word.
    honoured: tuple[object, ...] = ()


def _switch(instead: str, honoured: bool = False) -> InactiveKey:
    return InactiveKey(instead, read_switch, (honoured,))


def _one_of(*words: str) -> Reader:
    def read(value: object) -> str:
        if not is_word(value, *words):
            raise ValueError(f"write one of {', '.join(words)}")
        return str(value).strip().lower()

    return read


_NO_HEADER = "only the start and end tokens are taken out of a reply"
_NO_SEQLOG = "logs go to the console only"
_OWN_ALLOCATOR = "torch's own allocator is used"

INACTIVE_KEYS: Mapping[str, InactiveKey] = {
    "network.disable_fetch_requests": _switch("no URL in a request is ever fetched", True),
    "network.reasoning_suppress_header": InactiveKey(_NO_HEADER),
    "model.backend": InactiveKey("gpuloom's own engine runs the model"),
    "model.output_chunking": _switch("cache is claimed as the output grows", True),
    "model.disable_output_chunking": _switch("cache is claimed as the output grows"),
    "model.tensor_parallel_backend": InactiveKey("gpuloom chooses the link", _one_of("native", "nccl")),
    "model.cpu_moe_offload_layers": InactiveKey("no layer is offloaded", read_whole_number, (0,)),
    "model.vision": _switch("images are not read"),
    "model.reasoning_suppress_header": InactiveKey(_NO_HEADER),
    "model.harmony": _switch("channels are not parsed"),
    "model.muse_glimmer": _switch("channels are not parsed"),
    "model.no_flash_attention": _switch("the attention kernel is chosen to suit the card"),
    "model.fasttensors": _switch("there is one loader, which streams weights"),
    "model.low_mem": _switch("there is one loader, which streams weights"),
    "draft_model.draft_gpu_split": InactiveKey(
        "the draft model sits whole beside each replica's last stage", honoured=([], "auto")
    ),
    "memory.sysmem_recurrent_cache": InactiveKey("no cache is kept in host memory", read_whole_number, (0,)),
    "memory.sysmem_kv_cache": InactiveKey("no cache is kept in host memory", read_whole_number, (0,)),
    "memory.cuda_malloc_async": _switch(_OWN_ALLOCATOR),
    "developer.unsafe_launch": _switch("no start-up check is skipped"),
    "developer.uvloop": InactiveKey("the event loop is not a setting", read_switch),
    "developer.seqlog": _switch(_NO_SEQLOG),
    "developer.seqlog_server_url": InactiveKey(_NO_SEQLOG),
    "developer.seqlog_api_key": InactiveKey(_NO_SEQLOG),
}
