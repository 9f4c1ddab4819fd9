"""A map from runs of tokens to values, whose look-ups cost the same however many runs it holds."""

from collections.abc import Iterable, Reversible
from dataclasses import dataclass, field
from itertools import islice
from typing import Generic, TypeVar

import numpy as np

from outcrop.cache.identity import Tokens, common

TOKEN_BYTES = 4

T = TypeVar("T")


@dataclass(eq=False, slots=True)
class _Node(Generic[T]):
    edge: bytes
    """The tokens between its parent and it, as bytes, which Python compares fastest."""
    children: dict[bytes, "_Node[T]"] = field(default_factory=dict)
    """By the first token of their edges."""
    values: dict[T, None] = field(default_factory=dict)
    """A set in the order of insertion."""


class Trie(Generic[T]):
    """A radix tree. Every node but the root has values, or several children. It is not safe for several threads."""

    def __init__(self) -> None:
        self._root: _Node[T] = _Node(b"")

    def add(self, tokens: Tokens, value: T) -> None:
        key = tokens.tobytes()
        depth, node = self._path(key)[-1]
        child, agreed = _partial_edge(node, key, depth)
        if child:
            node = _split(node, child, agreed)
            depth += agreed
        if depth < len(key):
            leaf: _Node[T] = _Node(key[depth:])
            node.children[leaf.edge[:TOKEN_BYTES]] = leaf
            node = leaf
        node.values[value] = None

    def remove(self, tokens: Tokens, value: T) -> None:
        """The value must have been added under these tokens."""
        nodes = [node for _, node in self._path(tokens.tobytes())]
        node = nodes.pop()
        del node.values[value]
        if nodes and not node.values and not node.children:
            del nodes[-1].children[node.edge[:TOKEN_BYTES]]
            node = nodes.pop()
        if nodes and not node.values and len(node.children) == 1:
            (child,) = node.children.values()
            child.edge = node.edge + child.edge
            nodes[-1].children[node.edge[:TOKEN_BYTES]] = child

    def prefixes(self, tokens: Tokens) -> list[T]:
        """The values of every run that `tokens` starts with."""
        return [value for _, node in self._path(tokens.tobytes()) for value in node.values]

    def longest_prefix(self, tokens: Tokens, count: int) -> tuple[int, list[T]]:
        """The length of the longest run that `tokens` starts with, and the latest `count` of its values."""
        for depth, node in reversed(self._path(tokens.tobytes())):
            if node.values:
                return depth // TOKEN_BYTES, list(_latest(node.values, count))
        return 0, []

    def nearest(self, tokens: Tokens, count: int) -> tuple[int, list[T]]:
        """The most tokens that any run shares with `tokens`, and values of runs that share so many.

        Those are up to `count` of the run that ends there, and one from each of the latest `count` ways to go on.
        """
        key = tokens.tobytes()
        depth, node = self._path(key)[-1]
        child, agreed = _partial_edge(node, key, depth)
        if child:
            return (depth + agreed) // TOKEN_BYTES, [_first_value(child)]
        if not depth:
            return 0, []
        onward = [_first_value(child) for child in _latest(node.children.values(), count)]
        return depth // TOKEN_BYTES, [*_latest(node.values, count), *onward]

    def _path(self, key: bytes) -> list[tuple[int, _Node[T]]]:
        """Each node that `key` passes, with its depth in bytes."""
        depth = 0
        node = self._root
        path = [(depth, node)]
        while True:
            child = node.children.get(key[depth : depth + TOKEN_BYTES])
            if child is None or not key.startswith(child.edge, depth):
                return path
            depth += len(child.edge)
            node = child
            path.append((depth, node))


def _partial_edge(node: _Node[T], key: bytes, depth: int) -> tuple[_Node[T] | None, int]:
    """The child in whose edge `key` ends or turns off, and the bytes of that edge that agree."""
    child = node.children.get(key[depth : depth + TOKEN_BYTES])
    if child is None:
        return None, 0
    agreed = common(np.frombuffer(child.edge, np.int32), np.frombuffer(key, np.int32, offset=depth))
    return child, agreed * TOKEN_BYTES


def _split(parent: _Node[T], child: _Node[T], size: int) -> _Node[T]:
    middle: _Node[T] = _Node(child.edge[:size])
    child.edge = child.edge[size:]
    middle.children[child.edge[:TOKEN_BYTES]] = child
    parent.children[middle.edge[:TOKEN_BYTES]] = middle
    return middle


def _first_value(node: _Node[T]) -> T:
    """The first that lies on the way down through the latest children."""
    while not node.values:
        node = next(reversed(node.children.values()))
    return next(reversed(node.values))


def _latest(items: Reversible[T], count: int) -> Iterable[T]:
    return islice(reversed(items), count)
