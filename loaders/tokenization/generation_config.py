"""What a model's own files say about generating: when to stop, and how to sample."""

from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from loaders.errors import ModelFolderError
from loaders.files.model_folder import read_optional_json


class SamplingDefaults(BaseModel, frozen=True, allow_inf_nan=False):
    """The values for a request that is silent: generation_config.json's, else the neutral ones."""

    temperature: float = Field(default=1.0, ge=0)
    top_k: int = Field(default=0, ge=-1)
    top_p: float = Field(default=1.0, ge=0, le=1)
    min_p: float = Field(default=0.0, ge=0, le=1)
    repetition_penalty: float = Field(default=1.0, gt=0)


def read_sampling_defaults(folder: Path) -> SamplingDefaults:
    path = folder / "generation_config.json"
    values = read_optional_json(path)
    if values.get("do_sample") is False:
        values["temperature"] = 0.0
    try:
        return SamplingDefaults.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        raise ModelFolderError(
            f"{path}: {problem['loc'][0]} is {problem['input']!r}. {problem['msg']}."
        ) from error


def read_end_ids(folder: Path) -> frozenset[int]:
    """Every `eos_token_id` of config.json and generation_config.json. Each may be one id or a list."""
    ids: set[int] = set()
    for path in (folder / "config.json", folder / "generation_config.json"):
        stated = read_optional_json(path).get("eos_token_id")
        listed = stated if isinstance(stated, list) else [] if stated is None else [stated]
        if any(type(token_id) is not int for token_id in listed):
            raise ModelFolderError(f"{path}: eos_token_id is {stated!r}. It must be an id or a list of ids.")
        ids.update(token_id for token_id in listed if token_id >= 0)
    return frozenset(ids)
