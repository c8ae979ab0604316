"""GPU profiles, compile-only devices, and what a kernel or a collective costs."""

from jshard.hardware.cards import HARDWARE
from jshard.hardware.gpu import Chip, Hardware

__all__ = ["HARDWARE", "Chip", "Hardware"]
