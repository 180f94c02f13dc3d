"""Prints an `Explanation` as text for a terminal, or as one page of HTML.

The page has no script and fetches nothing. It draws the graph as a version control log is drawn: a
row for each launch, and a *rail* that runs down from it to the last launch that reads its results.
That stays legible at any length.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources

import jinja2
from markupsafe import Markup

from tenjit.errors import printable
from tenjit.tools.explain import Explanation, LaunchReport


def as_text(found: Explanation, heading: Mapping[str, str]) -> str:
    return "\n".join(map(printable, _lines(found, heading)))


def _lines(found: Explanation, heading: Mapping[str, str]) -> Iterator[str]:
    """The summary comes last, where a terminal leaves it in view."""
    for number, launch in enumerate(found.launches):
        yield f"#{number:<4}{launch.name} -> {', '.join(launch.results)}"
        rows = [("ops", op) for op in launch.ops]
        rows += [("reads", f"the input {name!r}") for name in launch.inputs]
        rows += [("reads", f"#{x.launch}, not fused: {x.not_fused_because}") for x in launch.reads]
        rows += [("writes", f"the output {name!r}") for name in launch.outputs]
        rows += [("time", speed(launch))] if launch.seconds is not None else []
        for (above, _), (label, text) in itertools.pairwise([("", ""), *rows]):
            yield f"     {'' if label == above else label:<8}{text}"
        yield ""
    if found.seconds:
        yield f"{'kernel':<22}{'launches':>8}{'ms':>10}{'share':>7}{'of roofline':>13}  ops"
        for x in totals(found):
            roof = f"{x.roofline_seconds / x.seconds:.0%}" if x.launch.bound and x.seconds else ""
            times = f"{x.seconds * 1e3:10.3f}{x.seconds / found.seconds:7.0%}{roof:>13}"
            yield f"{x.launch.name:<22}{x.count:8}{times}  {', '.join(kinds(x.launch.ops))}"
        yield ""
    for label, value in {**heading, **overview(found)}.items():
        if value:
            yield f"{label:<16}{value}"


#: In pixels. Rails move closer together when there are many.
_RAIL_SPACING, _WIDEST = 14, 280


def as_html(found: Explanation, heading: Mapping[str, str]) -> str:
    environment = jinja2.Environment(
        autoescape=True,
        finalize=lambda x: x if isinstance(x, Markup) else printable(str(x)),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    template = environment.from_string((resources.files(__package__) / "report.html").read_text())
    rails = lay_out(found.launches)
    count = 1 + max((row.own for row in rails), default=0)
    return template.render(
        found=found,
        facts={**heading, **overview(found)},
        totals=totals(found),
        kinds=kinds,
        speed=speed,
        rails=rails,
        rail_count=count,
        spacing=min(_RAIL_SPACING, _WIDEST / count),
        slowest=max((launch.seconds or 0 for launch in found.launches), default=0),
    )


@dataclass(frozen=True)
class Rails:
    """The rails that cross one row of the page. They are numbered from the left."""

    #: The rail of this row's launch, and whether it goes on downward.
    own: int
    continues: bool
    #: For each rail that comes from above, the launch at which it starts.
    above: dict[int, int]
    #: The rails that this launch reads, and those of them that it is the last to read.
    read: list[int]
    ending: list[int]


def lay_out(launches: Sequence[LaunchReport]) -> list[Rails]:
    """Assign a rail to each launch. What a loop carries back up is not drawn."""
    last_reader = {x.launch: n for n, launch in enumerate(launches) for x in launch.reads}
    rows: list[Rails] = []
    live: dict[int, int] = {}
    for number, launch in enumerate(launches):
        above, writers = dict(live), {edge.launch for edge in launch.reads}
        read = sorted(rail for rail, writer in above.items() if writer in writers)
        ending = [rail for rail in read if last_reader[above[rail]] == number]
        live = {rail: writer for rail, writer in above.items() if rail not in ending}
        own = next(rail for rail in itertools.count() if rail not in live)
        if continues := last_reader.get(number, number) > number:
            live[own] = number
        rows.append(Rails(own, continues, above, read, ending))
    return rows


def kinds(ops: Iterable[str]) -> list[str]:
    """Count source ops by their kind, as in `["MatMul", "2 Add"]`."""
    counts = Counter(op.partition(" ")[0] for op in ops)
    return [kind if count == 1 else f"{count} {kind}" for kind, count in counts.items()]


def counted(count: int, one: str, several: str = "") -> str:
    return f"{count} {one if count == 1 else several or one + 's'}"


def size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 3)
    return f"{count / 1024**power:.1f} {' KMG'[power]}iB" if power else counted(count, "byte")


def speed(launch: LaunchReport) -> str:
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


@dataclass
class Total:
    """The sum over all the launches of one kernel. `launch` is the `first` of them."""

    first: int
    launch: LaunchReport
    count: int = 0
    seconds: float = 0
    roofline_seconds: float = 0


def totals(found: Explanation) -> list[Total]:
    """A total for each kernel, slowest first."""
    by_name: dict[str, Total] = {}
    for number, launch in enumerate(found.launches):
        total = by_name.setdefault(launch.name, Total(number, launch))
        total.count += 1
        total.seconds += launch.seconds or 0
        total.roofline_seconds += launch.roofline_seconds or 0
    return sorted(by_name.values(), key=lambda total: -total.seconds)
