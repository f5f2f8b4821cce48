"""The one table from an object to what regrow has attached to it, since a parameter can carry no such reference.

Owners are held weakly, and each owner keeps its keys alive. Nothing iterates over the table, so a look-up costs the
same however many runs there are, and is safe while another thread changes it.
"""

import threading
import weakref
from collections.abc import Iterable
from typing import Any, Literal, TypeAlias, get_args

Role: TypeAlias = Literal["layer", "attachment", "resume check", "loaded positions"]

LOCK = threading.RLock()  # reentrant, because the garbage collector may drop an owner while it is held
_OWNERS: dict[str, dict[int, "weakref.ref[Any]"]] = {role: {} for role in get_args(Role)}


def claim(role: Role, key: object, owner: object) -> Any:
    """Make ``owner`` the owner of ``key``, and return the one before, if there is one."""
    table = _OWNERS[role]
    address = id(key)  # forget must not hold the key itself

    def forget(reference: "weakref.ref[Any]") -> None:
        with LOCK:
            if table.get(address) is reference:
                del table[address]

    with LOCK:
        earlier = owner_of(role, key)
        table[address] = weakref.ref(owner, forget)
    return earlier


def release(role: Role, key: object, owner: object) -> None:
    """Undo :func:`claim`, unless another has claimed ``key`` since."""
    with LOCK:
        if owner_of(role, key) is owner:
            del _OWNERS[role][id(key)]


def owner_of(role: Role, key: object) -> Any:
    reference = _OWNERS[role].get(id(key))
    return None if reference is None else reference()


def owners_of(role: Role, keys: Iterable[object]) -> set[Any]:
    return {reference() for reference in map(_OWNERS[role].get, map(id, keys)) if reference is not None} - {None}
