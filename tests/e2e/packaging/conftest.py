import shutil
import subprocess

import pytest

from tests.support.daemon import CHECKOUT


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A git repository of the files that a commit of this checkout would hold."""
    copy = tmp_path_factory.mktemp("source")
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=CHECKOUT, text=True).split("\0"):
        if (CHECKOUT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, copy / name)
    git = [
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.invalid",
        "-c",
        "commit.gpgsign=false",
    ]
    for arguments in (["init", "--quiet"], ["add", "."], ["commit", "--quiet", "--no-verify", "-m", "Copy"]):
        subprocess.run([*git, *arguments], cwd=copy, check=True)
    return copy


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    """Removed afterwards, unlike pytest's own folders: an environment with torch takes up to 5 GB."""
    folder = tmp_path_factory.mktemp("scratch")
    yield folder
    shutil.rmtree(folder)
