"""Vector loads through views that wrap, clamp or mirror, and so are plain but at the borders."""

from math import inf

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Pointer, Value
from tenjit.codegen.span import Span
from tenjit.dialect import dims
from tenjit.dialect.dims import Call, Dim

#: Fewer lanes are loaded one by one as fast.
_FEWEST_LANES = 4


def load(buffer: Pointer, offset: Dim) -> Value:
    """If no step from lane to lane exceeds 1, the two ends show whether every step is 1."""
    lanes = b.lane_count(offset)
    if lanes < _FEWEST_LANES or _steps(offset, b.lanes(lanes))[1] != 1:
        return buffer[offset]

    def at(lane: Dim) -> Dim:
        return dims.substitute(offset, dict.fromkeys(dims.variables(b.lanes(lanes)), lane))

    def one_by_one() -> Value:
        gathered = b.stack_array(buffer.dtype, lanes)
        for lane in Span.whole(lanes).each():
            gathered[lane] = buffer[at(lane)]
        return gathered.load(lanes)

    plain = b.number(at(lanes - 1) - at(0)).eq(lanes - 1)
    like = b.constant(0, buffer.dtype, lanes)
    return b.if_else(plain, lambda: (buffer + at(0)).load(lanes), one_by_one, like)


def _steps(dim: Dim, lane: Dim) -> tuple[float, float]:
    """Bounds on how much `dim` grows from one lane to the next."""
    low = high = 0.0
    for monomial, factor in dims.terms(dim).items():
        if b.lane_count(*monomial) == 1:
            continue
        steps = -inf, inf
        match monomial:
            case (atom,) if atom == lane:
                steps = 1, 1
            case (Call(function="min" | "max", args=args),):
                lows, highs = zip(*(_steps(arg, lane) for arg in args))
                steps = min(lows), max(highs)
            case (Call(function="mod", args=(dividend, divisor)),) if b.lane_count(divisor) == 1:
                least, most = _steps(dividend, lane)
                steps = (-inf, most) if least >= 0 else steps
        least, most = sorted(step * factor for step in steps)
        low, high = low + least, high + most
    return low, high
