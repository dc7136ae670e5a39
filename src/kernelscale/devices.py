"""GPUs: dense peak rates and nodes, and memory as CUDA reports it."""

import re
from typing import Any, NamedTuple

from kernelscale.dtypes import precision

# What has a peak rate: the rate's unit, and the milliseconds that one takes at a rate of 1.
RATE_UNITS = {"byte": ("TB/s", 1e-9), "FLOP": ("TFLOP/s", 1e-9), "link byte": ("GB/s", 1e-6)}


class Chip(NamedTuple):
    """What sets the steps in a kernel's time: its streaming `multiprocessors`, and its L2 cache in `l2_mib`.

    A 0 stands for an unknown figure. A law then leaves out the terms that need it.

    >>> find_device("h200_sxm").chip
    Chip(multiprocessors=132, l2_mib=60)
    """

    multiprocessors: int = 0
    l2_mib: int = 0


UNKNOWN_CHIP = Chip()


class Device(NamedTuple):
    """One GPU's peaks.

    Attributes:
        name: Its name in the collection.
        pattern: A regular expression for the `device` text of its tables.
        memory_tb_per_s: The bandwidth of its memory.
        tflops_16bit: Dense arithmetic in 16 bits. `tflops_8bit` and `tflops_4bit` are the same for 8 and 4.
        memory_gib: The nominal size of its memory.
        link_gb_per_s: One direction of the link within a node.
        reported_gib: The total that CUDA reports, where it is known.
        float_bits: The narrowest floating-point arithmetic that it has.
        node_gpus: The GPUs in a node.
        linked_gpus: Those that the fast link joins: of a node, or of a whole rack.
        chip: Its multiprocessors and L2 cache, where they are known.

    >>> h200 = find_device("h200_sxm")
    >>> round(h200.tflops_16bit / h200.memory_tb_per_s)  # FLOPs for each byte, at the roofline's knee
    206
    """

    name: str
    pattern: str
    memory_tb_per_s: float
    tflops_16bit: float
    tflops_8bit: float
    tflops_4bit: float
    memory_gib: float
    link_gb_per_s: float
    reported_gib: float | None = None
    float_bits: int = 16
    node_gpus: int = 8
    linked_gpus: int = 8
    chip: Chip = UNKNOWN_CHIP

    @property
    def total_gib(self) -> float:
        """The memory that a framework sees, or the nominal size where no report of it is known.

        >>> find_device("h100_sxm").total_gib
        79.19
        """
        return self.reported_gib or self.memory_gib

    def tflops(self, math_bits: int) -> float:
        """Peak TFLOP/s for arithmetic in 16, 8 or 4 bits."""
        return {16: self.tflops_16bit, 8: self.tflops_8bit, 4: self.tflops_4bit}[math_bits]

    def peak_rate(self, unit: str, dtype: str = "float16") -> float:
        """The peak for one of the `RATE_UNITS`. Only that of a FLOP depends on the dtype."""
        if unit == "FLOP":
            return self.tflops(precision(dtype).math_bits)
        return self.memory_tb_per_s if unit == "byte" else self.link_gb_per_s

    def peak_ms(self, count: Any, unit: str, dtype: str = "float16") -> Any:
        """The time for so many of one of the `RATE_UNITS`, at the peak rate.

        >>> round(find_device("h200_sxm").peak_ms(9.6e9, "byte"), 3)
        2.0
        """
        return RATE_UNITS[unit][1] * count / self.peak_rate(unit, dtype)


# The GPUs of the collection, from AIConfigurator's system files.
# A GPU without a narrow format repeats the rate of the next wider one. The A100's 8-bit rate is INT8.
# The reported sizes are from logs of vLLM and PyTorch, and vary by about 0.1 GiB with the driver.
# For the RTX PRO 6000, the system file has the Workstation Edition's 1.792 TB/s.
_PEAKS = (
    Device("a100_sxm", r"A100.SXM4.80GB", 2.039, 312, 624, 624, 80, 300, 79.15),
    Device("h100_sxm", r"H100( 80GB HBM3|.SXM\d?)?$", 3.35, 989, 1978, 1978, 80, 450, 79.19, 8),
    Device("h200_sxm", r"\bH200(.SXM\d?)?$", 4.8, 989, 1978, 1978, 141, 450, 139.8, 8),
    Device("b200_sxm", r"\bB200", 7.7, 2250, 4500, 9000, 180, 900, 178.35, 4),
    Device("b300_sxm", r"\bB300", 7.75, 2250, 4500, 14000, 269, 900, 267.69, 4),
    Device("gb200", r"GB200", 8.0, 2500, 5000, 10000, 185, 900, 184.31, 4, node_gpus=4, linked_gpus=72),
    Device("gb300", r"GB300", 8.0, 2500, 5000, 15000, 278, 900, 276.5, 4, node_gpus=4, linked_gpus=72),
    Device("l40s", r"L40S", 0.864, 362, 733, 733, 45, 32, 44.39, 8),
    Device("rtx_pro_6000_server", r"RTX PRO 6000 Blackwell Server", 1.597, 468, 936, 1871, 96, 64, 94.97, 4),
    Device("b60", r"Pro B60|0xe211", 0.456, 98.3, 98.3, 98.3, 24, 28.4),
)
# As CUDA reports them. The L2 caches of the B300 and GB300 are taken to be those of the B200 and GB200.
_CHIPS = {
    "a100_sxm": Chip(108, 40),
    "h100_sxm": Chip(132, 50),
    "h200_sxm": Chip(132, 60),
    "b200_sxm": Chip(148, 126),
    "b300_sxm": Chip(148, 126),
    "gb200": Chip(152, 129),
    "gb300": Chip(152, 129),
    "l40s": Chip(142, 96),
    "rtx_pro_6000_server": Chip(188, 128),
}
DEVICES = tuple(device._replace(chip=_CHIPS.get(device.name, UNKNOWN_CHIP)) for device in _PEAKS)
# With those for which the collection has no table, from AMD's documents. Seven links join a GPU to its peers.
KNOWN_DEVICES = (
    *DEVICES,
    Device("mi300x", r"MI.?300X", 5.3, 1307.4, 2614.9, 2614.9, 192, 7 * 64, float_bits=8),
    Device("mi355x", r"MI.?355X", 8.0, 2500, 5000, 10000, 288, 7 * 76.8, float_bits=4),
)
# Stands in for an unknown GPU, where a factor of a few does not matter.
TYPICAL_DEVICE = next(device for device in DEVICES if device.name == "h100_sxm")


def find_device(name: str) -> Device | None:
    """The peaks for a table's `device` text or a system name; None for a GPU not listed.

    Args:
        name: Such as "NVIDIA H200" or "h200_sxm".

    >>> find_device("NVIDIA H200").memory_tb_per_s
    4.8
    >>> find_device("NVIDIA H100 PCIe") is None
    True
    """
    name = name.strip()
    matching = (d for d in KNOWN_DEVICES if name == d.name or re.search(d.pattern, name, re.IGNORECASE))
    return next(matching, None)
