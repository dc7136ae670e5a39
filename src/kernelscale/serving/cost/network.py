"""What leaves a node: over a rack's NVLink, or else over the network.

Rates and the latency are those of AIConfigurator's system files. AISimulate's have since corrected the
network cards of B200 and GB200 to 400 Gb/s.
"""

import numpy as np

from kernelscale.devices import Device
from kernelscale.kernels.base import Number

LATENCY_MS = 0.01  # of one message between nodes
# One direction of each GPU's own network card.
_NETWORK_GB_PER_S = {
    "a100_sxm": 25, "h100_sxm": 50, "h200_sxm": 50, "b200_sxm": 50, "b300_sxm": 100, "gb200": 50,
    "gb300": 100, "l40s": 50, "rtx_pro_6000_server": 50, "b60": 50,
}  # fmt: skip


def between_nodes_ms(device: Device, size_bytes: Number, gpus: Number, messages: Number = 1) -> Number:
    """The time for one of so many `gpus` to send bytes to other nodes, in `messages` one after another."""
    gb_per_s = np.where(gpus <= device.linked_gpus, device.link_gb_per_s, _NETWORK_GB_PER_S[device.name])
    return messages * LATENCY_MS + 1e-6 * size_bytes / gb_per_s


def transfer_ms(device: Device, size_bytes: Number) -> Number:
    """The time to send bytes from one GPU to a GPU of another worker, which is taken to be in the next node.

    >>> from kernelscale.devices import find_device
    >>> [round(float(transfer_ms(find_device(gpu), 9e8)), 2) for gpu in ("h200_sxm", "gb200")]
    [18.01, 1.01]
    """
    return between_nodes_ms(device, size_bytes, gpus=device.node_gpus + 1)
