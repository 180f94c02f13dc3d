"""The time that each kernel of one call took."""

from dataclasses import dataclass


def printable(text: str) -> str:
    """`text` with its control characters spelt out, so that no name can act on a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


@dataclass(frozen=True)
class KernelProfile:
    name: str
    ops: tuple[str, ...]
    seconds: float
    flops: int
    bytes: int

    @property
    def gflops(self) -> float:
        return self.flops / max(self.seconds, 1e-9) / 1e9

    @property
    def gbps(self) -> float:
        return self.bytes / max(self.seconds, 1e-9) / 1e9


class Profile(tuple[KernelProfile, ...]):
    """An entry for each launch, in order. It prints as a table."""

    @property
    def seconds(self) -> float:
        return sum(kernel.seconds for kernel in self)

    def __str__(self) -> str:
        lines = [f"{'kernel':<16}{'ms':>9}{'GFLOP/s':>9}{'GB/s':>8}  ops"]
        for k in self:
            ops = printable(" ".join(op.split(" ")[0] for op in k.ops))
            lines.append(f"{k.name:<16}{k.seconds * 1e3:9.3f}{k.gflops:9.1f}{k.gbps:8.1f}  {ops}")
        return "\n".join([*lines, f"{'total':<16}{self.seconds * 1e3:9.3f}"])
