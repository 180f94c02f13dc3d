"""An explanation as one page of HTML, which has no script and fetches nothing.

The graph is drawn as a version control log is: a row for each launch, and a rail that runs down
from it for as long as others have yet to read its results. That stays legible at any length.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import resources

import jinja2
from markupsafe import Markup

from tenjit.errors import printable
from tenjit.tools.explain import Explanation, Launch, summary

#: In pixels. Rails move closer together when there are many.
_RAIL_SPACING, _WIDEST = 14, 280


@dataclass(frozen=True)
class Rails:
    """What crosses one row. Rails are numbered from the left."""

    own: int
    #: Whether its own goes on downward.
    continues: bool
    #: For each rail that comes from above, the launch at which it starts.
    above: dict[int, int]
    read: list[int]
    ending: list[int]


def lay_out(launches: Sequence[Launch]) -> list[Rails]:
    """What a loop carries back up is not drawn."""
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


def as_html(found: Explanation, heading: Mapping[str, str]) -> str:
    environment = jinja2.Environment(
        autoescape=True,
        finalize=lambda x: x if isinstance(x, Markup) else printable(str(x)),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    template = environment.from_string((resources.files(__package__) / "page.html").read_text())
    rails = lay_out(found.launches)
    count = 1 + max((row.own for row in rails), default=0)
    return template.render(
        found=found,
        facts={**heading, **summary.overview(found)},
        totals=summary.totals(found),
        kinds=summary.kinds,
        speed=summary.speed,
        rails=rails,
        rail_count=count,
        spacing=min(_RAIL_SPACING, _WIDEST / count),
        slowest=max((launch.seconds or 0 for launch in found.launches), default=0),
    )
