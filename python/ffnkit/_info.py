"""What ffnkit finds on this machine."""

from dataclasses import dataclass

from ffnkit import _native

_CPU, _GPU = 0, 1


@dataclass(frozen=True)
class Device:
    name: str
    tier: str  # the family of kernels that it runs, such as "avx2" or "sm90"
    cores: int  # multiprocessors, or the threads of a call on NumPy arrays; torch tensors use torch's threads


@dataclass(frozen=True)
class Info:
    version: str
    cpu: Device
    gpus: tuple[Device, ...]
    why_no_gpu: str | None

    def __str__(self) -> str:
        lines = [f"ffnkit {self.version}", f"cpu: {self.cpu.name}, {self.cpu.cores} threads, {self.cpu.tier} kernels"]
        lines += [
            f"cuda:{i}: {gpu.name}, {gpu.cores} multiprocessors, {gpu.tier} kernels" for i, gpu in enumerate(self.gpus)
        ]
        return "\n".join([*lines, self.why_no_gpu] if self.why_no_gpu else lines)


def info() -> Info:
    """The version, the devices present and the kernels that each will run. Print it for a summary."""
    gpus: list[Device] = []
    while True:
        try:
            gpus.append(Device(*_native.describe_device(_GPU, len(gpus))))
        except RuntimeError as absence:
            cpu = Device(*_native.describe_device(_CPU, 0))
            return Info(_native.version, cpu, tuple(gpus), None if gpus else str(absence))
