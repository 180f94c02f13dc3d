"""An explanation for a terminal."""

from collections.abc import Iterator, Mapping

from tenjit.errors import printable
from tenjit.tools.explain import Explanation
from tenjit.tools.explain.summary import kinds, overview, speed, totals


def as_text(found: Explanation, heading: Mapping[str, str]) -> str:
    return "\n".join(map(printable, _lines(found, heading)))


def _lines(found: Explanation, heading: Mapping[str, str]) -> Iterator[str]:
    """The summary is last, where a terminal leaves it in view."""
    for number, launch in enumerate(found.launches):
        yield f"#{number:<4}{launch.name} -> {', '.join(launch.results)}"
        rows = [("ops", op) for op in launch.ops]
        rows += [("reads", f"the input {name!r}") for name in launch.inputs]
        rows += [("reads", f"#{x.launch}, not fused: {x.not_fused_because}") for x in launch.reads]
        rows += [("writes", f"the output {name!r}") for name in launch.outputs]
        rows += [("time", speed(launch))] if launch.seconds is not None else []
        for place, (label, text) in enumerate(rows):
            yield f"     {'' if place and rows[place - 1][0] == label else label:<8}{text}"
        yield ""
    if found.seconds:
        yield f"{'kernel':<22}{'launches':>8}{'ms':>10}{'share':>7}{'of roofline':>13}  ops"
        for x in totals(found):
            roof = f"{x.roofline_seconds / x.seconds:.0%}" if x.launch.bound and x.seconds else ""
            figures = (
                f"{x.count:8}{x.seconds * 1e3:10.3f}{x.seconds / found.seconds:7.0%}{roof:>13}"
            )
            yield f"{x.launch.name:<22}{figures}  {', '.join(kinds(x.launch.ops))}"
        yield ""
    for label, value in {**heading, **overview(found)}.items():
        if value:
            yield f"{label:<16}{value}"
