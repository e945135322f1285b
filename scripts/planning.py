"""Chooses and plans the settings with which the scripts time a model."""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path

import yaml

from backends.bottleneck.estimates import estimate_work
from backends.protocol.counters import StepCounters
from daemon.cli.bench.workloads import Workload
from daemon.config.load import LoadedConfig
from daemon.reconciler.resolve import resolve_config
from loaders.devices.inventory import read_inventory
from loaders.errors import GpuloomError
from loaders.planner.explain.report import draw_plan
from loaders.planner.plan import ModelPlan, Plan
from loaders.planner.planner import make_plan
from loaders.planner.request import PlanRequest
from loaders.sources.model_source import open_source

MAX_BATCH_SIZE = 256
MIN_SEQ_LEN = 8192


def add_set_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--set",
        type=_model_setting,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="a key of `model:`",
    )


def _model_setting(text: str) -> tuple[str, object]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    try:
        return key, yaml.safe_load(value)
    except yaml.YAMLError as error:
        raise argparse.ArgumentTypeError(f"{value!r} is not a YAML value") from error


def model_settings(folder: Path, workloads: Sequence[Workload]) -> dict[str, object]:
    """A recurrent model holds a large state for each sequence, so the planner chooses its batch size."""
    longest = max(workload.context_tokens for workload in workloads)
    return {
        "model_name": str(folder),
        "max_seq_len": max(MIN_SEQ_LEN, 1 << (longest - 1).bit_length()),
        **(
            {} if open_source(folder).read_spec().has_recurrent_layers else {"max_batch_size": MAX_BATCH_SIZE}
        ),
    }


def plan_config(loaded: LoadedConfig, environment: Mapping[str, str]) -> Plan:
    devices = read_inventory(loaded.config.hardware, environment)
    plan = make_plan(PlanRequest(resolve_config(loaded).models, devices))
    if not plan.fits:
        raise GpuloomError(f"the model does not fit.\n{draw_plan(plan)}")
    return plan


def decode_step_bytes(plan: ModelPlan, workload: Workload) -> float:
    """Returns the bytes that the bottleneck verdict counts for the average decode step of one stream."""
    context = workload.prompt_tokens + workload.output_tokens // 2
    step = StepCounters(steps=1, tokens=1, logit_tokens=1, context_tokens=context, attention_pairs=context)
    return estimate_work(plan, plan.spec.full_shard, step).total_bytes
