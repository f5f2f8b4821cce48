"""Emit the instructions that cut a long vector into registers, and join them again."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from ..vectors import shuffle

BYTE, INDEX = ir.IntType(8), ir.IntType(64)


def viewed_as(builder: Any, vector: Any, entry: Any) -> Any:
    """The same bits, as a vector of another integer type."""
    return builder.bitcast(vector, ir.VectorType(entry, vector.type.count * vector.type.element.width // entry.width))


def joined(builder: Any, vectors: Sequence[Any]) -> Any:
    """One vector of a power of two of equally long ones."""
    while len(vectors) > 1:
        order = range(2 * vectors[0].type.count)
        vectors = [shuffle(builder, *pair, order) for pair in zip(vectors[::2], vectors[1::2], strict=True)]
    return vectors[0]


def pieces_of(builder: Any, vector: Any, length: int) -> list[Any]:
    return [shuffle(builder, vector, vector, range(at, at + length)) for at in range(0, vector.type.count, length)]


def by_register(builder: Any, emit: Callable[..., Any], length: int, *vectors: Any) -> Any:
    pieces = zip(*(pieces_of(builder, vector, length) for vector in vectors), strict=True)
    return joined(builder, [emit(builder, *piece) for piece in pieces])
