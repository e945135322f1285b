"""The work of a process that probes links."""

import torch

from backends.links.probe import offers_direct_copies, probe_pair
from backends.workers.messages import Probed, ProbeLinks, Stage
from backends.workers.own_device import open_all
from backends.workers.progress import Progress


def probe_links(order: ProbeLinks, progress: Progress) -> Probed:
    places = open_all(order.devices)
    torch.seed()
    progress.enter(Stage.LINK_PROBE)
    for first, second in order.pairs:
        if not offers_direct_copies(places[first], places[second]):
            return Probed(without_direct_copies=(first, second))
        probe_pair(places[first], places[second])
        progress.advance()
        progress.report()  # so that a stall is laid to the right pair
    return Probed(without_direct_copies=None)
