"""Replaces a method on one object. The object stays what it was, which proxies would not allow."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any


class Patch:
    def __init__(self, owner: Any, name: str, replacement: Callable[..., Any]) -> None:
        self.owner, self.name, self.replacement = owner, name, replacement
        self.previous = vars(owner).get(self._slot)
        self.original = getattr(owner, self._slot)
        if self.previous == _plain_method(owner, name):  # left behind by an offload hook or a copy
            self.previous = None
        self.observer: Callable[..., Any] | None = None
        self.__signature__ = inspect.signature(self.original)  # some pipelines inspect it
        vars(owner)[self._slot] = self

    @property
    def _slot(self) -> str:
        """CPU offloading wraps `forward`, and has to move the weights before an engine reads them."""
        return "_old_forward" if self.name == "forward" and hasattr(self.owner, "_old_forward") else self.name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.observer:
            return self.observer(self.replacement, *args, **kwargs)
        return self.replacement(*args, **kwargs)

    def remove(self) -> None:
        if vars(self.owner).get(self._slot) is not self:
            return
        if self.previous is None and self._slot == self.name:
            del vars(self.owner)[self.name]
        else:
            vars(self.owner)[self._slot] = self.original

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the owner has its own weights, so it gets the plain method."""
        return _plain_method, (self.owner, self.name)


def _plain_method(owner: Any, name: str) -> Any:
    return getattr(type(owner), name).__get__(owner)


def find_patch(owner: Any, name: str) -> Patch | None:
    return next((each for slot in (name, f"_old_{name}") if isinstance(each := vars(owner).get(slot), Patch)), None)


@contextlib.contextmanager
def observed(owner: Any, name: str, observer: Callable[..., Any]) -> Iterator[None]:
    """Route a method's calls through `observer(method, *args, **kwargs)`, whether or not it is patched."""
    existing = find_patch(owner, name)
    patch = existing or Patch(owner, name, lambda *args, **kwargs: patch.original(*args, **kwargs))
    patch.observer = observer
    try:
        yield
    finally:
        patch.observer = None
        if not existing:
            patch.remove()
