"""Downloads a repository from the Hugging Face Hub."""

import asyncio
import logging
import re
from pathlib import Path
from typing import Literal

import msgspec
from fastapi import APIRouter, Request, Response
from pydantic import Field

from endpoints.generation.context import app_context
from endpoints.generation.control import DaemonControl
from endpoints.http.auth import ADMIN_KEY
from endpoints.http.body import Body, describe_body, parse_body
from endpoints.http.errors import ApiError, quoted
from endpoints.http.responses import CancellableResponse
from loaders.files.folder_names import safe_relative_path
from loaders.sources.download import DownloadError, DownloadRequest, download_repository

logger = logging.getLogger(__name__)
router = APIRouter()

_MAX_PATTERNS = 256
_REPO_ID = re.compile(
    r"(?P<id>(\w[\w.-]{0,95}/)?\w[\w.-]{0,95})(:(?P<quantization>\w[\w.-]{0,150}))?", re.ASCII
)


class DownloadBody(Body):
    repo_id: str = Field(description="Such as `owner/name`, or `owner/name:Q4_K_M` for one GGUF model.")
    repo_type: Literal["model", "lora"] = "model"
    folder_name: str = Field(default="", description="Unset: the repository's name.")
    revision: str = Field(default="", max_length=256)
    token: str = Field(default="", description="Unset: the server's own `HF_TOKEN`.")
    include: list[str] = Field(default=[], max_length=_MAX_PATTERNS, description="Patterns. Unset: `*`.")
    exclude: list[str] = Field(default=[], max_length=_MAX_PATTERNS)
    timeout: float = Field(
        default=0, ge=0, le=1_000_000, description="Seconds for the whole download. 0: no limit."
    )
    chunk_limit: float = Field(default=0, description="Has no effect.")


@router.post("/v1/download", dependencies=ADMIN_KEY, openapi_extra=describe_body(DownloadBody))
async def download_from_hub(request: Request) -> Response:
    """Responds once the download is complete. A failure, timeout or disconnect leaves no files behind."""
    body = await parse_body(request, DownloadBody)
    download = parse_download(body)
    target = _choose_target(body, app_context(request).control)
    warnings = ["chunk_limit is ignored: the hub's client sizes its own reads."] if body.chunk_limit else []
    return CancellableResponse(_download(download, target, body, warnings))


async def _download(
    download: DownloadRequest, target: Path, body: DownloadBody, warnings: list[str]
) -> bytes:
    async def warn(warning: str) -> None:
        logger.warning("%s It is downloaded anyway.", warning)
        warnings.append(warning)

    timeout_s, on_unservable = body.timeout, warn if body.repo_type == "model" else None
    logger.info("Downloading %s into %s.", download.repo_id, target)
    try:
        async with asyncio.timeout(timeout_s or None):
            await download_repository(download, target, on_unservable=on_unservable)
    except TimeoutError:
        message = f"{download.repo_id} was not downloaded within the timeout of {timeout_s:g} s."
        logger.warning("%s", message)
        raise ApiError(message, param="timeout") from None
    except DownloadError as error:
        logger.warning("%s", error)
        raise ApiError(str(error)) from error
    except asyncio.CancelledError:
        logger.warning("The download of %s was cancelled, as its client disconnected.", download.repo_id)
        raise
    logger.info("Downloaded %s.", download.repo_id)
    return msgspec.json.encode({"download_path": str(target), "warnings": warnings})


def parse_download(body: DownloadBody) -> DownloadRequest:
    repo_id, token = body.repo_id.strip(), body.token.strip()
    if not (match := _REPO_ID.fullmatch(repo_id)):
        raise ApiError(
            f"repo_id is {quoted(repo_id)}. Write it as owner/name, not as a URL.", param="repo_id"
        )
    if not re.fullmatch(r"[\w.~+/=-]{0,4096}", token, re.ASCII):
        raise ApiError("token holds characters that no token has. Copy it again.", param="token")
    # A form that is left empty sends [""].
    include, exclude = (
        tuple(filter(None, map(str.strip, patterns))) for patterns in (body.include, body.exclude)
    )
    return DownloadRequest(
        match["id"], body.revision.strip() or None, token or None, include, exclude, match["quantization"]
    )


def _choose_target(body: DownloadBody, control: DaemonControl) -> Path:
    name = safe_relative_path(body.folder_name.strip() or body.repo_id.rpartition("/")[2])
    if name is None:
        raise ApiError(
            f"folder_name is {quoted(body.folder_name)}. Give a plain name, with no leading / and no `..`.",
            param="folder_name",
        )
    return (control.defaults.lora.lora_dir if body.repo_type == "lora" else control.defaults.model_dir) / name
