"""The `gpuloom` command on a fake RTX 3090, on which another program is busy. It can start no worker."""

from pathlib import Path

from pytest import MonkeyPatch

from daemon.cli import main
from tests.support.nvml import FakeCard, install_fake_nvml

if __name__ == "__main__":
    card = FakeCard("GPU-a", free_mib=20 * 1024, reserved_mib=512, busy_percent=37)
    install_fake_nvml(MonkeyPatch(), Path.cwd(), [card])
    main()
