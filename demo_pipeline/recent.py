"""A mapping that keeps only what was used last."""

from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")

LIMIT = 8


class Recent(Generic[K, V]):
    def __init__(self) -> None:
        self.items: dict[K, V] = {}

    def get(self, key: K) -> V | None:
        return self.put(key, self.items.pop(key)) if key in self.items else None

    def put(self, key: K, value: V) -> V:
        self.items[key] = value
        if len(self.items) > LIMIT:
            del self.items[next(iter(self.items))]
        return value
