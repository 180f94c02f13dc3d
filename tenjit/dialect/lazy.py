"""`functools.cached_property`, less the lock that makes it slow before Python 3.12."""

import functools
from typing import Any, TypeVar

T = TypeVar("T")


class lazy(functools.cached_property[T]):
    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is None:
            return self
        value = instance.__dict__[self.attrname] = self.func(instance)
        return value
