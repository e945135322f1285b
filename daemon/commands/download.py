"""`gpuloom download`: fetch a repository from the Hugging Face hub."""

import enum
import sys
from typing import Annotated

import typer

from daemon.commands.options import ConfigOption


class RepoType(enum.StrEnum):
    MODEL = "model"
    LORA = "lora"


def download(
    repo_id: Annotated[str, typer.Argument(metavar="REPO", help="Such as owner/name.")],
    config: ConfigOption = None,
    repo_type: Annotated[RepoType, typer.Option(help="Into model_dir, or lora_dir.")] = RepoType.MODEL,
    folder_name: Annotated[str, typer.Option(help="Default: the repository's name.")] = "",
    revision: Annotated[str, typer.Option(help="A branch, tag or commit.")] = "",
    token: Annotated[str, typer.Option(help="Default: HF_TOKEN, which other users cannot see.")] = "",
    include: Annotated[list[str] | None, typer.Option(help="Only files of this pattern. Repeat it.")] = None,
    exclude: Annotated[list[str] | None, typer.Option(help="No files of this pattern. Repeat it.")] = None,
) -> None:
    """Download a model or LoRA adapter, and print its folder. A failure or Ctrl-C leaves nothing behind."""
    import asyncio

    from daemon.config.load import load_config
    from daemon.console.download_progress import progress_display
    from daemon.console.text import one_line, show
    from endpoints.admin.download_routes import DownloadBody, read_order
    from loaders.download import DownloadError, download_repository
    from loaders.folder_names import confine

    request = read_order(
        DownloadBody.model_construct(
            repo_id=repo_id, revision=revision, token=token, include=include or [], exclude=exclude or []
        )
    )
    if (name := confine(folder_name.strip() or request.repo_id.rpartition("/")[2])) is None:
        raise DownloadError(
            f"--folder-name is {folder_name!r}. Give a plain name, with no leading / and no `..`."
        )
    defaults = load_config(config).config.model
    folder = (defaults.lora.lora_dir if repo_type == RepoType.LORA else defaults.model_dir) / name
    with progress_display() as on_progress:
        asyncio.run(download_repository(request, folder, on_progress))
    show(one_line(str(folder)), sys.stdout)
