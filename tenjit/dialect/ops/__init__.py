"""The primitives of the `tj` dialect. Composites are in `tenjit.dialect.composites`."""

# ruff: noqa: F403
from tenjit.dialect.ops.base import *
from tenjit.dialect.ops.control import *
from tenjit.dialect.ops.data import *
from tenjit.dialect.ops.elementwise import *
from tenjit.dialect.ops.reductions import *
