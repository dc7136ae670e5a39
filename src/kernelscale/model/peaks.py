"""A device's peak rates, in the units of a law's prices."""

from kernelscale.devices import Device
from kernelscale.dtypes import precision
from kernelscale.model.curves import Layout


def peaks_ms(layout: Layout, device: Device | None) -> dict[str, float]:
    """The device's best time for each unit that has a peak rate."""
    if device is None:
        return {}
    math_bits = precision(layout.labels.get(layout.family.dtype or "", "float16")).math_bits
    return {
        "byte": 1e-9 / device.memory_tb_per_s,
        "FLOP": 1e-9 / device.tflops(math_bits),
        "link byte": 1e-6 / device.link_gb_per_s,
    }
