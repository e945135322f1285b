"""The `gpuloom` command, with its workers forked by the fork servers."""

from backends.serving import launcher
from daemon.cli import main
from tests.support.fork_server import fork_child

if __name__ == "__main__":
    assert hasattr(launcher, "start_child")
    launcher.start_child = fork_child
    main()
