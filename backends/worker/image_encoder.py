"""Runs transformers' vision tower and projector. Only a leader with `vision` imports this module."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from backends.errors import WorkerError
from backends.protocol.images import Image
from backends.quantization.checkpoint import read_tensor
from backends.scheduler.images import Embeddings
from backends.worker.image_processor import ImageProcessor
from backends.worker.process import HeartbeatSender
from loaders.checkpoint import Checkpoint
from loaders.checkpoint.vision import VISION, read_preprocessor_config
from loaders.models.vision import Vision
from loaders.process.fair_executor import FairExecutor

_PROCESSOR_THREADS = 2
_TEXT_MODULES = ("language_model.", "text_model.", "lm_head.")


class ImageEncoder:
    """Encodes one image at a time, in its own thread and CUDA stream, so that steps go on meanwhile."""

    def __init__(
        self,
        vision: Vision,
        folder: Path,
        checkpoint: Checkpoint,
        dtype: torch.dtype,
        device: torch.device,
        heartbeat: HeartbeatSender,
    ) -> None:
        transformers.logging.set_verbosity(logging.ERROR)
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        # cuDNN would load hundreds of MiB of kernels, and compile a plan for each new size of image.
        torch.backends.cudnn.enabled = False
        torch.backends.cuda.enable_cudnn_sdp(False)
        self.vision = vision
        self._dtype, self._device = dtype, device
        self._processor = ImageProcessor(vision, read_preprocessor_config(folder))
        self._model = _load_model(folder, checkpoint, dtype, heartbeat.advance).to(device)
        for layers in self._model.modules():
            for layer in layers if isinstance(layers, nn.ModuleList) else ():
                layer.register_forward_hook(lambda *_: heartbeat.tick())
        self._stream = torch.cuda.Stream() if device.type == "cuda" else None  # type: ignore[no-untyped-call]
        self._processor_threads = FairExecutor("image processor", _PROCESSOR_THREADS, _PROCESSOR_THREADS)
        self._tower_thread = ThreadPoolExecutor(1, "vision tower")

    def submit(self, caller: str, image: Image) -> Future[Embeddings]:
        return self._processor_threads.submit(caller, self._encode, image)

    def encode_largest(self) -> None:
        """Loads the tower's kernels, and takes the most memory that any image needs."""
        size = self.vision.largest_size
        self.submit("", Image.of(size, bytes(3 * size.width * size.height))).result()

    def _encode(self, image: Image) -> Embeddings:
        embeddings = self._tower_thread.submit(self._run_tower, self._processor(image)).result()
        if len(embeddings) != (expected := self.vision.num_tokens(image.size)):
            raise WorkerError(f"the image encoder gave {len(embeddings)} tokens instead of {expected}")
        return embeddings.view(torch.uint8).numpy().data

    @torch.inference_mode()
    def _run_tower(self, inputs: dict[str, Tensor]) -> Tensor:
        with torch.cuda.stream(self._stream):
            inputs = {name: values.to(self._device) for name, values in inputs.items()}
            output = self._model.get_image_features(**inputs, return_dict=True)
            parts = [output.pooler_output, *(output.get("deepstack_features") or ())]
            del output
            # A part is a tensor, or a tuple with one for each image.
            rows = [(part if isinstance(part, Tensor) else part[0]).flatten(0, -2) for part in parts]
            return torch.cat(rows, dim=1).to(self._dtype).cpu()


class _PatchProjection(nn.Module):
    """A 3D convolution of a batch of single patches, over which torch would loop without cuDNN."""

    def __init__(self, convolution: nn.Conv3d) -> None:
        super().__init__()
        self.weight, self.bias = convolution.weight, convolution.bias

    def forward(self, patches: Tensor) -> Tensor:
        return nn.functional.linear(patches.flatten(1), self.weight.flatten(1), self.bias)


def _load_model(
    folder: Path, checkpoint: Checkpoint, dtype: torch.dtype, on_bytes: Callable[[int], None]
) -> Any:
    """Returns the family's whole model with an empty language model, so transformers maps all the names."""
    config = transformers.AutoConfig.from_pretrained(folder)
    vars(config).pop("quantization_config", None)
    text = config.text_config
    text.num_hidden_layers, text.layer_types = 0, []
    text.vocab_size, text.vocab_size_per_layer_input, text.pad_token_id = 1, 1, None
    text.hidden_size_per_layer_input, config.audio_config = 0, None
    tensors = {}
    for name, tensor in checkpoint.items():
        if name.startswith(VISION):
            tensors[name.removeprefix(VISION)] = values = read_tensor(tensor.values, torch.device("cpu"))
            on_bytes(values.numel() * dtype.itemsize)
    model_class: Any = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    model, report = model_class.from_pretrained(
        None, config=config, state_dict=tensors, dtype=dtype, output_loading_info=True
    )
    if missing := [name for name in report["missing_keys"] if not any(own in name for own in _TEXT_MODULES)]:
        raise WorkerError(f"the weight files in {folder} lack {min(missing)}. Set vision: false")
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Conv3d):
            model.set_submodule(name, _PatchProjection(module))
    # Mistral 3 squeezes the first dimension of its projector's output, which fails for an image of one token.
    if projector := getattr(model.model, "multi_modal_projector", None):
        projector.register_forward_hook(lambda _module, _inputs, rows: rows.reshape(1, -1, rows.shape[-1]))
    return model.model
