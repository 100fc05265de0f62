"""Keeps a rank on the CPUs next to its GPU. Linux then takes its host memory from that NUMA node first."""

import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from finback.config import Config
from finback.config.layout import RankInfo, node_ranks

logger = logging.getLogger(__name__)

PCI_DEVICES = Path("/sys/bus/pci/devices")
MIN_CPUS_PER_RANK = 2  # one thread launches steps while another waits for their results


def bind_to_numa_node(config: Config, place: RankInfo) -> None:
    """Never widens the affinity that the process was given, and keeps it if too little would be left."""
    allowed, cpus = os.sched_getaffinity(0), _cpus_next_to(place.gpu)
    neighbours = [_cpus_next_to(RankInfo.of(config, rank).gpu) for rank in node_ranks(config, place.node)].count(cpus)
    cpus &= allowed
    if cpus == allowed or len(cpus) < MIN_CPUS_PER_RANK * neighbours:
        return
    for thread in os.listdir("/proc/self/task"):
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cpus)
    torch.set_num_threads(min(torch.get_num_threads(), len(cpus) // neighbours))
    logger.info("Bound to the %d CPUs of GPU %d's NUMA node", len(cpus), place.gpu)


def _cpus_next_to(gpu: int) -> set[int]:
    """Empty where the machine does not say, as in some sandboxes."""
    card: Any = torch.cuda.get_device_properties(gpu)  # torch's stubs lack the PCI address
    path = PCI_DEVICES / f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}.0/local_cpulist"
    try:
        spans = [span.split("-") for span in path.read_text().replace(",", " ").split()]
    except OSError:
        return set()
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}
