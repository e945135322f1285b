"""The self-test's small random model: writing it, serving it on real workers, and comparing its tokens."""

import asyncio
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from backends.errors import WorkerError
from backends.protocol.messages import StepReport, Submit
from backends.protocol.requests import Logprobs, Request
from backends.protocol.sampling_params import SamplingParams
from backends.protocol.transport import Transport
from backends.serving.launch import EngineLaunch
from backends.serving.launch_spec import LaunchSpec, ModelFiles
from backends.serving.launcher import ProcessLauncher
from backends.serving.worker_group import WorkerGroup
from loaders.checkpoint import find_checkpoint
from loaders.checkpoint.config_file import read_model_spec
from loaders.devices.device import Device
from loaders.models.tensors import TensorSpec, model_tensors
from loaders.planner.plan import ReplicaPlan
from loaders.planner.planner import make_plan
from loaders.planner.request import PlanRequest
from loaders.settings.hardware import HardwareSettings
from loaders.settings.model import ModelSettings
from loaders.sources.model_source import open_source
from loaders.sources.resolved import ResolvedModel
from loaders.tokenization.model_text import load_model_text
from loaders.tokenization.tokenizer_config import read_tokenizer_config

# Splitting a model changes the order of its sums. In float32, that moves a logprob far less than this.
TOLERANCE = 0.005

_PROMPT_LENGTHS = (1, 17, 100, 200)  # The longest is prefilled in chunks, beside the others' decodes.
_NEW_TOKENS = 16
_SETTINGS = ModelSettings(
    id="self-test", dtype="float32", max_seq_len=256, cache_size=1024, chunk_size=128, max_batch_size=4
)
# Sharp attention and logits make every token depend on the whole prompt, and on every rank.
_GAINS = {"q_proj": 2.0, "o_proj": 0.5, "lm_head": 2.0}


class Token(NamedTuple):
    id: int
    logprobs: Logprobs


Answers = list[list[Token]]  # One list of tokens for each prompt.


class Split(NamedTuple):
    strategy: str
    num_replicas: int = 1
    pp_size: int = 1
    tp_size: int = 1

    @property
    def num_devices(self) -> int:
        return self.num_replicas * self.pp_size * self.tp_size


class Comparison(NamedTuple):
    num_tokens: int  # that were compared and agreed
    largest_difference: float  # among their logprobs
    mismatch: str | None = None


class SampleModel:
    """A Llama with a layer and a KV head for each device, so that every split can use all of them."""

    def __init__(self, folder: Path, devices: Sequence[Device], hardware: HardwareSettings) -> None:
        self._folder = folder
        self._devices = devices
        self._hardware = hardware
        _write_config_and_tokenizer(folder, len(devices))
        self._spec = spec = read_model_spec(folder)
        rng = np.random.default_rng(0)
        weights = {name: _random_weight(name, tensor, rng) for name, tensor in model_tensors(spec).items()}
        save_file(weights, folder / "model.safetensors")
        text = load_model_text(open_source(folder), _SETTINGS, folder)
        self._files = ModelFiles((), find_checkpoint(folder, spec), text, read_tokenizer_config(folder))
        prompts = (rng.integers(spec.vocab_size, size=length).tolist() for length in _PROMPT_LENGTHS)
        greedy = SamplingParams(temperature=0)
        self._requests = [Request(prompt, _NEW_TOKENS, greedy, top_logprobs=5) for prompt in prompts]

    def serve(self, split: Split, transport: Transport | None) -> list[Answers]:
        """Returns each replica's answers, in the order of the devices. No worker outlives the call."""
        launch_spec = self.plan(split)
        replicas = sorted(launch_spec.plan.replicas, key=lambda replica: replica.device_indices)

        async def serve_all() -> list[Answers]:
            runs = (self._serve_replica(launch_spec, replica, transport) for replica in replicas)
            return await asyncio.gather(*runs)

        return asyncio.run(serve_all())

    def plan(self, split: Split) -> LaunchSpec:
        degrees = {
            "gpus": tuple(device.index for device in self._devices[: split.num_devices]),
            "replicas": split.num_replicas,
            "pipeline_parallel_size": split.pp_size,
            "tensor_parallel_size": split.tp_size,
        }
        model = ResolvedModel(_SETTINGS.model_copy(update=degrees), self._spec, self._folder)
        plan = make_plan(PlanRequest([model], self._devices, link_route=self._hardware.link_route))
        if not plan.fits:
            raise WorkerError(f"the model does not fit. {plan.problems[0]}")
        spare_bytes = {own.device.index: max(0, own.budget_bytes - own.planned_bytes) for own in plan.devices}
        return LaunchSpec(model, self._files, plan.models[0], self._hardware, spare_bytes)

    async def _serve_replica(
        self, launch_spec: LaunchSpec, plan: ReplicaPlan, transport: Transport | None
    ) -> Answers:
        answers: Answers = [[] for _ in self._requests]
        ended = asyncio.get_running_loop().create_future()  # with a sequence's failure, or with None

        def on_report(report: StepReport) -> None:
            for output in report.outputs:
                assert output.token_id is not None and output.logprobs
                answers[output.sequence_id].append(Token(output.token_id, output.logprobs))
            is_complete = all(len(tokens) == _NEW_TOKENS for tokens in answers)
            if (report.failures or is_complete) and not ended.done():
                ended.set_result(WorkerError(report.failures[0].reason) if report.failures else None)

        group = WorkerGroup(ProcessLauncher(), lambda: self._hardware, on_report, lambda: True)
        launch = EngineLaunch(launch_spec, plan, launch_spec.plan.id, group)
        try:
            await launch.load_over(transport)
            group.workers[plan.leader_rank].process.send(Submit(list(enumerate(self._requests))))
            await asyncio.wait([ended, group.failure], return_when=asyncio.FIRST_COMPLETED)
            if error := (ended if ended.done() else group.failure).result():
                raise error
            return answers
        finally:
            await launch.close()


def compare(answers: Answers, expected: Answers) -> Comparison:
    """Rounding may break a near tie the other way. The texts then part, so that prompt's comparison ends."""
    num_tokens, largest = 0, 0.0
    for prompt, (tokens, expected_tokens) in enumerate(zip(answers, expected, strict=True)):
        for position, (token, reference) in enumerate(zip(tokens, expected_tokens, strict=True)):
            ours, best = token.logprobs.chosen, reference.logprobs.chosen
            as_expected = dict(reference.logprobs.top).get(token.id, -np.inf)
            # NaN fails both comparisons.
            if not (abs(ours - best) <= TOLERANCE and best - as_expected <= TOLERANCE):
                mismatch = (
                    f"token {position} of prompt {prompt} is {token.id} with a logprob of {ours:.4f}, "
                    f"not {reference.id} with {best:.4f}"
                )
                return Comparison(num_tokens, largest, mismatch)
            num_tokens, largest = num_tokens + 1, max(largest, abs(ours - best))
            if token.id != reference.id:
                break
    return Comparison(num_tokens, largest)


def _write_config_and_tokenizer(folder: Path, num_devices: int) -> None:
    config = {
        "model_type": "llama",
        "torch_dtype": "float32",
        "hidden_size": 256,
        "head_dim": 64,
        "num_hidden_layers": num_devices,
        "num_attention_heads": 2 * num_devices,
        "num_key_value_heads": num_devices,
        "intermediate_size": 256 * num_devices,
        "vocab_size": 512 * num_devices,
        "tie_word_embeddings": False,
    }
    (folder / "config.json").write_text(json.dumps(config))
    # The prompts are token ids, so the tokenizer only has to make the folder complete.
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))


def _random_weight(name: str, tensor: TensorSpec, rng: np.random.Generator) -> np.ndarray:
    noise = rng.standard_normal(tensor.shape, dtype=np.float32)
    if len(tensor.shape) == 1:
        return 1 + noise / 10  # A norm's weights.
    gain = _GAINS.get(name.split(".")[-2], 1.0)
    return noise * np.float32(gain / tensor.shape[1] ** 0.5)
