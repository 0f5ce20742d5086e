"""What a function's bytecode reads: paths such as `CONFIG["mlp"].scale`.

A path starts at a global, an imported module or a closure's cell. One that starts at anything else, such as a local
or a call's result, has no known start, and so stands for those hops from any object.
"""

import dis
from collections.abc import Hashable, Iterator, Sequence
from functools import lru_cache
from types import CodeType
from typing import Literal, NamedTuple


class Hop(NamedTuple):
    # `optional` is an attribute that may be missing, and `get` is the method of that name with a constant key.
    kind: Literal["global", "module", "cell", "attribute", "optional", "item", "get"]
    key: Hashable


class Read(NamedTuple):
    hops: tuple[Hop, ...]
    looks_inside: bool = True  # False if only the value's identity counts, as in `bias is None`


# In the spellings of Python 3.11 to 3.14.
_PADDING = ("EXTENDED_ARG", "NOP", "PRECALL", "PUSH_NULL", "NOT_TAKEN")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")

ANY_ATTRIBUTE = Read((Hop("attribute", "__dict__"),))


@lru_cache(maxsize=1024)
def reads_of(code: CodeType) -> tuple[Read, ...]:
    """Every path in the code, in branches that do not run too."""
    return tuple(dict.fromkeys(_reads(_instructions(code), code.co_freevars)))


def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname not in _PADDING]


def _reads(code: Sequence[dis.Instruction], cells: Sequence[str]) -> Iterator[Read]:
    # `calls += 1` reads `calls` only to store it again. Its load and its store share one place in the source.
    stores = (each.positions for each in code if each.opname.startswith("STORE_"))
    stored = {place for place in stores if place is not None and place.col_offset is not None}
    at, asks_for_attribute = 0, False
    while at < len(code):
        first = code[at]
        hops = _start(first, cells)
        at += 1
        if hops is None or first.positions in stored:
            continue
        while (hop := _next_hop(code[at : at + 4])) and code[at].positions not in stored:
            hops.append(hop)
            at += 1 if hop.kind == "attribute" else 2
        if asks_for_attribute:
            name = _constant_argument(code[at : at + 3])
            if isinstance(name, str):
                hops.append(Hop("optional", name))
            else:
                yield ANY_ATTRIBUTE
        if hops == [Hop("global", "vars")]:
            yield ANY_ATTRIBUTE
        asks_for_attribute = hops in ([Hop("global", "getattr")], [Hop("global", "hasattr")])
        if hops:
            yield Read(tuple(hops), _looks_inside(code[at : at + 3]))


def _start(instruction: dis.Instruction, cells: Sequence[str]) -> list[Hop] | None:
    """The first hops of a path that starts with this instruction, or None if none does."""
    if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
        return [Hop("global", instruction.argval)]
    if instruction.opname == "LOAD_DEREF" and instruction.argval in cells and instruction.argval != "__class__":
        return [Hop("cell", instruction.argval)]
    if instruction.opname == "IMPORT_NAME":
        return [Hop("module", instruction.argval)]
    if instruction.opname in _ATTRIBUTES:
        return [Hop("attribute", instruction.argval)]
    return [] if _local_names(instruction) else None


def _next_hop(code: Sequence[dis.Instruction]) -> Hop | None:
    if len(code) < 2 or code[0].is_jump_target:  # after a jump, the operand may be another branch's
        return None
    if code[0].opname in _ATTRIBUTES:
        key = _constant_argument(code[1:])
        return Hop("get", key) if code[0].argval == "get" and key is not None else Hop("attribute", code[0].argval)
    subscripts = code[1].opname == "BINARY_SUBSCR" or code[1].argrepr == "[]"
    if code[0].opname in _CONSTANTS and subscripts and not code[1].is_jump_target:
        return Hop("item", code[0].argval) if isinstance(code[0].argval, str | int | tuple) else None
    return None


def _constant_argument(code: Sequence[dis.Instruction]) -> Hashable:
    """The constant that starts the code, if a call takes it with at most one more simple argument. Else None."""
    if len(code) < 2 or code[0].opname not in _CONSTANTS:
        return None
    call = code[2] if code[1].opname.startswith("LOAD_") and len(code) > 2 else code[1]
    return code[0].argval if call.opname == "CALL" else None


def _looks_inside(code: Sequence[dis.Instruction]) -> bool:
    """Whether the instructions that follow a path may depend on the contents of its value."""
    names = [each.opname for each in code]
    if names[:1] and names[0].startswith("POP_JUMP") and names[0].endswith("NONE"):
        return False
    key_or_none = bool(names) and names[0].startswith("LOAD_")
    return not (key_or_none and names[1:] and (names[1] in ("IS_OP", "STORE_SUBSCR") or names[1:] == ["COPY"] * 2))


def _local_names(instruction: dis.Instruction) -> list[str]:
    """The variables that an instruction loads. Python 3.13 may load two in one."""
    if "LOAD_FAST" not in instruction.opname and instruction.opname != "LOAD_DEREF":
        return []
    names = [instruction.argval] if isinstance(instruction.argval, str) else list(instruction.argval)
    return names[1:] if instruction.opname.startswith("STORE_") else names


def identity_questions(code: CodeType) -> Iterator[list[str]]:
    """The variables in each `a is b` and `type(a) is ...`. No object can intercept those two questions."""
    instructions = _instructions(code)
    for at, instruction in enumerate(instructions):
        before = instructions[max(at - 2, 0) : at]
        names = [name for each in before for name in _local_names(each)]
        if instruction.opname == "IS_OP" and len(names) > 1 and _local_names(before[-1]):
            yield names[-2:]
        asks_type = instruction.opname == "CALL" and len(names) == 1 and before[0].argval == "type"
        if asks_type and instructions[at + 1].opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            yield names
