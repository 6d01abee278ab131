"""What a check is given, and what it has found so far."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Check:
    device: str
    small: bool
    figures: dict = field(default_factory=dict)
    faults: list = field(default_factory=list)

    @property
    def devices(self):
        """The CPU, and then the device if it is another."""
        return list(dict.fromkeys(["cpu", self.device]))

    def require(self, name, holds):
        self.figures[name] = bool(holds)
        if not holds:
            self.faults.append(f'"{name}" does not hold.')

    def compare(self, name, by_device, tolerance):
        """A device draws other random numbers and rounds otherwise, so what it learns is only close to the CPU's."""
        self.figures[name] = {device: float(value) for device, value in by_device.items()}
        found, expected = by_device[self.device], by_device["cpu"]
        if not abs(found - expected) <= tolerance:
            self.faults.append(f'"{name}" is {found:.4g}, and {expected:.4g} on the CPU.')
