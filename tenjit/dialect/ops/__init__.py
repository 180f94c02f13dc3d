"""The primitives of the `tj` dialect. Composites are in `tenjit.dialect.composites`."""

# ruff: noqa: F403
from tenjit.dialect.ops.data import *
from tenjit.dialect.ops.elementwise import *
from tenjit.dialect.ops.fourier import *
from tenjit.dialect.ops.gradients import *
from tenjit.dialect.ops.reductions import *
from tenjit.dialect.tj import OPS as OPS
from tenjit.dialect.tj import Op as Op
