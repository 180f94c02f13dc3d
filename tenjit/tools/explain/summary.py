"""The words and totals that the text and the page share."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from tenjit.tools.explain import Explanation, Launch


def kinds(ops: Iterable[str]) -> list[str]:
    """Such as `["MatMul", "2 Add"]`."""
    counts = Counter(op.partition(" ")[0] for op in ops)
    return [kind if count == 1 else f"{count} {kind}" for kind, count in counts.items()]


def counted(count: int, one: str, several: str = "") -> str:
    return f"{count} {one if count == 1 else several or one + 's'}"


def size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 3)
    return f"{count / 1024**power:.1f} {' KMG'[power]}iB" if power else counted(count, "byte")


def speed(launch: Launch) -> str:
    if not launch.seconds:
        return "it did not run"
    text = f"{launch.seconds * 1e3:.3f} ms, {launch.gflops:.1f} GFLOP/s, {launch.gbps:.1f} GB/s"
    roof = launch.of_roofline
    return text if roof is None else f"{text}: {roof:.0%} of the roofline for {launch.bound}"


def overview(found: Explanation) -> dict[str, str]:
    names = {launch.name for launch in found.launches}
    ops = {op for launch in found.launches for op in launch.ops}
    launches = counted(len(found.launches), "launch", "launches")
    rows = {
        "device": f"cpu, {counted(found.threads, 'thread')}" if found.device == "cpu" else "cuda",
        "kernels": f"{launches} of {counted(len(names), 'kernel')},"
        f" for {counted(len(ops), 'source op')}",
        "need no kernel": ", ".join(kinds(sorted(found.ops_without_kernel))),
        "weights": size(found.weight_bytes),
    }
    if found.arena_bytes is not None:
        rows["arena"] = size(found.arena_bytes)
    if found.seconds is not None:
        rows["time"] = f"{found.seconds * 1e3:.3f} ms"
    if found.peak_gflops:
        rows["peaks"] = f"{found.peak_gflops:.0f} GFLOP/s, {found.peak_gbps:.0f} GB/s"
    return rows


@dataclass(frozen=True)
class Total:
    """All the launches of one kernel."""

    first: int
    launch: Launch
    count: int
    seconds: float
    roofline_seconds: float


def totals(found: Explanation) -> list[Total]:
    """Slowest first."""
    numbers: dict[str, list[int]] = {}
    for number, launch in enumerate(found.launches):
        numbers.setdefault(launch.name, []).append(number)
    rows = []
    for own in numbers.values():
        launches = [found.launches[number] for number in own]
        seconds = sum(launch.seconds or 0 for launch in launches)
        least = sum(launch.roofline_seconds or 0 for launch in launches)
        rows.append(Total(own[0], launches[0], len(own), seconds, least))
    return sorted(rows, key=lambda total: -total.seconds)
