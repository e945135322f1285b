import pytest

from loaders.devices.cards import CARDS
from loaders.devices.description import describe_machine
from loaders.devices.device import GIB, MIB, DeviceError
from tests.support.planning import EXAMPLES


@pytest.mark.parametrize(
    ("description", "sizes_gib"),
    [
        ("24,24,8", [24, 24, 8]),
        ("[22.5, 11GiB, 8 gb]", [22.5, 11, 8]),
        ("2x24, 8,", [24, 24, 8]),
        ("3 \u00d7 6G", [6, 6, 6]),
    ],
)
def test_sizes(description, sizes_gib):
    devices = describe_machine(description)
    assert [(device.index, device.free_bytes / GIB) for device in devices] == list(enumerate(sizes_gib))


@pytest.mark.parametrize(
    ("description", "names"),
    [
        ("4xA10G", ["A10G"] * 4),
        ("2x3090,1x4090", ["RTX 3090", "RTX 3090", "RTX 4090"]),
        ("2 X rtx3090ti, NVIDIA GeForce RTX 4090", ["RTX 3090 Ti", "RTX 3090 Ti", "RTX 4090"]),
        ("a100-40, A100 80G, NVIDIA A100-SXM4-40GB", ["A100-40GB", "A100-80GB", "A100-40GB"]),
        ("Tesla T4,a10,a6000,NVIDIA H100 80GB HBM3", ["T4", "A10", "RTX A6000", "H100"]),
    ],
)
def test_names_as_people_write_them(description, names):
    assert [device.name for device in describe_machine(description)] == names


def test_no_name_hides_another():
    for card in CARDS:
        assert {describe_machine(name)[0].name for name in (card.name, *card.aliases)} == {card.name}


def test_a_named_card_has_what_it_reports_and_not_what_it_is_sold_as():
    (card,) = describe_machine("A10G")
    assert 22 * GIB < card.free_bytes < card.total_bytes == 23028 * MIB


@pytest.mark.parametrize(
    ("description", "message"),
    [
        ("", "no card in it"),
        ("24,,24", "no card in it"),
        ("0xA10G", "no card in it"),
        ("4xA10GG", "Did you mean A10G"),
        ("0", "neither a known card nor a size"),
        ("-24", "neither a known card nor a size"),
        ("nan", "neither a known card nor a size"),
        ("3050", "Give any other card by its GiB"),
        ("999999x24", "more than 64 cards"),
    ],
)
def test_a_bad_description_is_refused(description, message):
    with pytest.raises(DeviceError, match=message):
        describe_machine(description)


def test_the_manual_lists_every_card():
    manual = (EXAMPLES.parent / "docs" / "placement.md").read_text(encoding="utf-8")
    assert [card.name for card in CARDS if card.name not in manual] == []
