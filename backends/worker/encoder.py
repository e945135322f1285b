"""Runs a sentence-transformers embedding model or cross-encoder, in batches of a bounded size."""

import gc
from typing import Any

import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

from backends.errors import WorkerError
from backends.protocol.messages import Embedding, EncoderInput, LoadEncoder, WorkerPhase
from backends.worker.device import memory_reader, own_uuid, require_cuda
from backends.worker.process import HeartbeatSender
from loaders.devices.device import MIB
from loaders.planner.encoder_memory import LATE_KERNELS_BYTES, outside_torch_bytes


class Encoder:
    def __init__(self, config: LoadEncoder, heartbeat: HeartbeatSender) -> None:
        self._config = config
        self._heartbeat = heartbeat
        if config.device.kind == "cuda":
            require_cuda()
        heartbeat.uuid = own_uuid(config.device)
        heartbeat.read_memory_bytes = memory_reader(config.device)

        heartbeat.enter(WorkerPhase.WEIGHT_READING)
        model = _read_model(config)
        self._model: Any = model
        self._max_tokens, self._default_prompt = config.max_tokens, ""
        if isinstance(model, SentenceTransformer):
            self._max_tokens = min(model.max_seq_length or config.max_tokens, config.max_tokens)
            model.max_seq_length = self._max_tokens
            self._default_prompt = model.prompts.get(model.default_prompt_name or "") or ""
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
            first, _ = self._encode_texts(["a", "a a"])  # A model that cannot pad fails here, not later.
            if on_gpu:
                self._limit_allocator()
                longest = "a " * self._max_tokens
                # With and without padding, attention takes different paths.
                self._encode_texts([longest] * (self._config.batch_tokens // self._max_tokens))
                self._encode_texts(
                    [longest] * max(1, self._config.batch_tokens // self._max_tokens - 1) + ["a"]
                )
                self._limit_allocator()
        except torch.OutOfMemoryError:
            raise WorkerError(
                f"its largest batch does not fit in the planned {self._config.planned_bytes // MIB:,} MiB, "
                "or another program took the card's memory. "
                "Set its encoder_device or embeddings_device to cpu"
            ) from None
        gc.freeze()
        dimensions = len(first.vector) // 4
        if self._config.is_reranker and dimensions != 1:
            raise WorkerError(f"it gives {dimensions} scores for a pair, but a reranker must give one")
        return dimensions

    def encode(self, inputs: list[EncoderInput]) -> list[Embedding]:
        """Batches the inputs longest first, so that little is spent on padding. A batch has one prompt."""
        limit, texts = self._max_tokens, [self._shortened(item) for item in inputs]
        prompts = [self._default_prompt if item.prompt is None else item.prompt for item in inputs]
        if self._config.is_reranker:
            columns = [[item.query for item in inputs], texts]
        else:
            columns = [[prompt + text for prompt, text in zip(prompts, texts, strict=True)]]
        rows = self._model.tokenizer(*columns, truncation=True, max_length=limit + 1)["input_ids"]
        lengths = [min(len(ids), limit) for ids in rows]
        vectors: dict[int, bytes] = {}
        for prompt in dict.fromkeys(prompts):
            pending = [index for index, own in enumerate(prompts) if own == prompt]
            pending.sort(key=lambda index: -lengths[index])
            while pending:
                size = self._config.batch_tokens // max(1, lengths[pending[0]])
                batch, pending = pending[:size], pending[size:]
                outputs = self._forward(
                    [(inputs[index].query or "", texts[index]) for index in batch], prompt
                )
                vectors.update(
                    zip(batch, (row.tobytes() for row in outputs.float().cpu().numpy()), strict=True)
                )
                self._heartbeat.advance()
        return [
            Embedding(vectors[index], lengths[index], len(ids) > limit or texts[index] != inputs[index].text)
            for index, ids in enumerate(rows)
        ]

    def _encode_texts(self, texts: list[str]) -> list[Embedding]:
        return self.encode([EncoderInput(text, query="a") for text in texts])

    def _forward(self, pairs: list[tuple[str, str]], prompt: str) -> torch.Tensor:
        """Each pair is a query and a text. An embedding model reads only the text."""
        options: dict[str, Any] = {
            "batch_size": len(pairs),
            "convert_to_tensor": True,
            "show_progress_bar": False,
        }
        outputs: torch.Tensor
        if self._config.is_reranker:
            outputs = self._model.predict(pairs, **options)
        else:
            outputs = self._model.encode([text for _, text in pairs], prompt=prompt, **options)
        return torch.reshape(outputs, (len(pairs), -1))

    def _shortened(self, item: EncoderInput) -> str:
        """Returns the text up to its `max_text_tokens`."""
        if (limit := item.max_text_tokens) is None:
            return item.text
        tokenizer = self._model.tokenizer
        tokens = tokenizer(item.text, add_special_tokens=False, truncation=True, max_length=limit + 1)
        if len(tokens["input_ids"]) <= limit:
            return item.text
        if tokenizer.is_fast:
            return item.text[: tokens.token_to_chars(limit - 1).end]
        return str(tokenizer.decode(tokens["input_ids"][:limit]))

    def _limit_allocator(self) -> None:
        """At its limit, torch's allocator frees its cached memory instead of growing past the plan."""
        outside_bytes = outside_torch_bytes(self._config.device)
        if charged_bytes := self._heartbeat.read_memory_bytes():
            outside_bytes = charged_bytes - torch.cuda.memory_reserved() + LATE_KERNELS_BYTES
        fraction = (self._config.planned_bytes - outside_bytes) / torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(min(1.0, max(0.0, fraction)))


def _read_model(config: LoadEncoder) -> SentenceTransformer | CrossEncoder:
    """Loads the model into host memory, so that weights larger than planned never reach the GPU."""
    options: dict[str, Any] = {"device": "cpu", "trust_remote_code": False, "local_files_only": True}
    options["model_kwargs"] = {"dtype": getattr(torch, config.dtype)}
    model: SentenceTransformer | CrossEncoder
    try:
        if config.is_reranker:
            model = CrossEncoder(config.folder, max_length=config.max_tokens, **options)
        else:
            model = SentenceTransformer(config.folder, **options)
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
