"""The makers' figures for common training GPUs."""

import re
from typing import NamedTuple


class Device(NamedTuple):
    tflops: float
    """Dense bf16."""
    memory_gib: float
    link_gb_per_s: float
    """One way, to another GPU of the same node."""


DEVICES = {
    "a100": Device(312, 79, 300),
    "h100_pcie": Device(756, 79, 50),
    "h100_nvl": Device(835, 93, 50),
    "h100": Device(989, 79, 450),
    "h200_nvl": Device(835, 139, 50),
    "h200": Device(989, 139, 450),
    "b200": Device(2250, 178, 900),
}


def known_device(name: str) -> Device | None:
    """From a name as the driver gives it, such as `NVIDIA H100 80GB HBM3`."""
    words = set(re.split(r"[\s_-]+", name.lower()))
    return next((device for key, device in DEVICES.items() if words >= set(key.split("_"))), None)
