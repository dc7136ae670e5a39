"""A device's peak rates, in the units of a law's prices."""

from kernelscale.devices import Device
from kernelscale.dtypes import precision
from kernelscale.model.curves import Layout


def peaks_ms(layout: Layout, device: Device | None) -> dict[str, float]:
    """The device's best time for each unit that has a peak rate, and for each term counted in one."""
    if device is None:
        return {}

    def flop_ms(dtype: str) -> float:
        return 1e-9 / device.tflops(precision(layout.labels.get(dtype, dtype)).math_bits)

    units = {
        "byte": 1e-9 / device.memory_tb_per_s,
        "FLOP": flop_ms(layout.family.dtype or "float16"),
        "link byte": 1e-6 / device.link_gb_per_s,
    }
    terms = (term for term in layout.family.terms if term.unit in units)
    return units | {t.name: flop_ms(t.dtype) if t.dtype else units[t.unit] for t in terms}
