"""The host tier with pinned memory, and with copies that run beside the steps."""

import pytest

from tests.support.host_cache import FAMILY_CHANGES, check_conversations_return


@pytest.mark.parametrize("model_type", FAMILY_CHANGES)
@pytest.mark.parametrize(("devices", "strategy"), [(1, "auto"), (2, "tensor"), (2, "layers")])
def test_answers_equal_transformers(tmp_path, tiny_folder, on_cards, model_type, devices, strategy):
    config = on_cards(devices, 3)
    config["model"]["gpu_strategy"] = strategy
    check_conversations_return(tmp_path, tiny_folder, model_type, config)
