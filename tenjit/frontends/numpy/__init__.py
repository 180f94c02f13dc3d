"""Traces a NumPy function into a `tj` graph."""

from tenjit.frontends.numpy.arguments import Arguments, Parameters, spec_of
from tenjit.frontends.numpy.captures import Captures
from tenjit.frontends.numpy.members import Inlined
from tenjit.frontends.numpy.program import Program
from tenjit.frontends.numpy.tracing import Request, Tracing, is_tracing

__all__ = [
    "Arguments",
    "Captures",
    "Inlined",
    "Parameters",
    "Program",
    "Request",
    "Tracing",
    "is_tracing",
    "spec_of",
]
