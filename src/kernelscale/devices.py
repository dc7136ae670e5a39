"""Dense peak rates of GPUs, as listed in AIConfigurator's system files."""

import re
from typing import Any, NamedTuple

from kernelscale.dtypes import precision

# What has a peak rate: the rate's unit, and the milliseconds that one takes at a rate of 1.
RATE_UNITS = {"byte": ("TB/s", 1e-9), "FLOP": ("TFLOP/s", 1e-9), "link byte": ("GB/s", 1e-6)}


class Device(NamedTuple):
    """One GPU's peaks. `link_gb_per_s` is one direction within a node."""

    name: str
    pattern: str
    memory_tb_per_s: float
    tflops_16bit: float
    tflops_8bit: float
    tflops_4bit: float
    memory_gib: float
    link_gb_per_s: float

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


# A GPU without a narrow format repeats the rate of the next wider one. The A100's 8-bit rate is INT8.
DEVICES = (
    Device("a100_sxm", r"A100.SXM4.80GB", 2.039, 312, 624, 624, 80, 300),
    Device("h100_sxm", r"H100( 80GB HBM3|.SXM\d?)?$", 3.35, 989, 1978, 1978, 80, 450),
    Device("h200_sxm", r"\bH200(.SXM\d?)?$", 4.8, 989, 1978, 1978, 141, 450),
    Device("b200_sxm", r"\bB200", 7.7, 2250, 4500, 9000, 180, 900),
    Device("b300_sxm", r"\bB300", 7.75, 2250, 4500, 14000, 269, 900),
    Device("gb200", r"GB200", 8.0, 2500, 5000, 10000, 185, 900),
    Device("gb300", r"GB300", 8.0, 2500, 5000, 15000, 278, 900),
    Device("l40s", r"L40S", 0.864, 362, 733, 733, 45, 32),
    Device("rtx_pro_6000_server", r"RTX PRO 6000 Blackwell Server", 1.792, 468, 936, 1871, 96, 64),
    Device("b60", r"Pro B60|0xe211", 0.456, 98.3, 98.3, 98.3, 24, 28.4),
)
# Stands in for an unknown GPU, where a factor of a few does not matter.
TYPICAL_DEVICE = next(device for device in DEVICES if device.name == "h100_sxm")


def find_device(name: str) -> Device | None:
    """The peaks for a table's `device` text or a system name; None for a GPU not listed.

    >>> find_device("NVIDIA H200").memory_tb_per_s
    4.8
    >>> find_device("NVIDIA H100 PCIe") is None
    True
    """
    name = name.strip()
    return next((d for d in DEVICES if name == d.name or re.search(d.pattern, name, re.IGNORECASE)), None)
