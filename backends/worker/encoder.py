"""Runs a sentence-transformers model in batches of a bounded number of tokens."""

import gc

import torch
from sentence_transformers import SentenceTransformer

from backends.errors import WorkerError
from backends.protocol.messages import Embedding, LoadEncoder, WorkerPhase
from backends.worker.device import memory_reader, own_uuid, require_cuda
from backends.worker.process import HeartbeatSender
from loaders.devices.device import MIB
from loaders.planner.embedding_memory import LATE_KERNELS_BYTES, outside_torch_bytes


class Encoder:
    def __init__(self, config: LoadEncoder, heartbeat: HeartbeatSender) -> None:
        self._config = config
        self._heartbeat = heartbeat
        if config.device.kind == "cuda":
            require_cuda()
        heartbeat.uuid = own_uuid(config.device)
        heartbeat.read_memory_bytes = memory_reader(config.device)

        heartbeat.enter(WorkerPhase.WEIGHT_READING)
        self._model = model = _read_model(config)
        self._max_tokens = model.max_seq_length = min(
            model.max_seq_length or config.max_tokens, config.max_tokens
        )
        self._prompt = model.prompts.get(model.default_prompt_name or "") or ""
        for layers in model.modules():
            for layer in layers if isinstance(layers, torch.nn.ModuleList) else ():
                layer.register_forward_hook(lambda *_: heartbeat.tick())  # a slow pass is not a stall

    def warm_up(self) -> int:
        """Returns the length of a vector. On a GPU it also runs the largest batch, within the plan."""
        self._heartbeat.enter(WorkerPhase.WARM_UP)
        on_gpu = self._config.device.kind == "cuda"
        try:
            if on_gpu:
                self._limit_allocator()
                self._model.to("cuda")
            (first,) = self.embed(["a"])
            if on_gpu:
                self._limit_allocator()
                longest = "a " * self._max_tokens
                # With and without padding, attention takes different paths.
                self.embed([longest] * (self._config.batch_tokens // self._max_tokens))
                self.embed([longest] * max(1, self._config.batch_tokens // self._max_tokens - 1) + ["a"])
                self._limit_allocator()
        except torch.OutOfMemoryError:
            raise WorkerError(
                f"its largest batch does not fit in the planned {self._config.planned_bytes // MIB:,} MiB, "
                "or another program took the card's memory. Set embeddings_device to cpu"
            ) from None
        gc.freeze()
        return len(first.vector) // 4

    def embed(self, texts: list[str]) -> list[Embedding]:
        """Batches the texts longest first, so that little is spent on padding."""
        limit = self._max_tokens
        prompted = [self._prompt + text for text in texts]
        rows = self._model.tokenizer(prompted, truncation=True, max_length=limit + 1)["input_ids"]
        lengths = [min(len(ids), limit) for ids in rows]
        pending = sorted(range(len(texts)), key=lambda index: -lengths[index])
        vectors: dict[int, bytes] = {}
        while pending:
            size = self._config.batch_tokens // max(1, lengths[pending[0]])
            batch, pending = pending[:size], pending[size:]
            encoded = self._model.encode(
                [texts[index] for index in batch],
                batch_size=size,
                convert_to_tensor=True,
                show_progress_bar=False,
            )
            vectors.update(zip(batch, (row.tobytes() for row in encoded.float().cpu().numpy()), strict=True))
            self._heartbeat.advance()
        return [Embedding(vectors[index], lengths[index], len(ids) > limit) for index, ids in enumerate(rows)]

    def _limit_allocator(self) -> None:
        """At its limit, torch's allocator frees its cached memory instead of growing past the plan."""
        outside_bytes = outside_torch_bytes(self._config.device)
        if charged_bytes := self._heartbeat.read_memory_bytes():
            outside_bytes = charged_bytes - torch.cuda.memory_reserved() + LATE_KERNELS_BYTES
        fraction = (self._config.planned_bytes - outside_bytes) / torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(min(1.0, max(0.0, fraction)))


def _read_model(config: LoadEncoder) -> SentenceTransformer:
    """Loads the model into host memory, so that weights larger than planned never reach the GPU."""
    try:
        model = SentenceTransformer(
            config.folder,
            device="cpu",
            trust_remote_code=False,
            local_files_only=True,
            model_kwargs={"dtype": getattr(torch, config.dtype)},
        )
    except ValueError as error:
        if "trust_remote_code" in str(error):
            raise WorkerError(f"{config.folder} needs its own code, which gpuloom never runs") from None
        raise
    if (weights_bytes := sum(tensor.nbytes for tensor in model.parameters())) > config.weights_bytes:
        raise WorkerError(
            f"its weights take {weights_bytes:,} bytes, but its config.json accounts for "
            f"{config.weights_bytes:,}. gpuloom cannot plan this architecture"
        )
    return model
