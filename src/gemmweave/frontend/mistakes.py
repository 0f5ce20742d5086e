"""Explains the errors of Python and JAX that a traced function runs into, where no traced value could refuse first."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from gemmweave.errors import ArgumentError, Error, ProgramError
from gemmweave.frontend.signature import Signature, branch_of, leaves
from gemmweave.frontend.tensor import NOT_FOR_JAX, Number, Tensor


@contextmanager
def explaining_mistakes(signature: Signature, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[None]:
    """Goes around the call of the function with these traced arguments. An error of any other cause passes."""
    arguments = signature.python.bind(*args, **kwargs).arguments
    try:
        yield
    except Error:
        raise
    except (AttributeError, TypeError) as error:
        if Tensor.__module__ in str(error) and re.search("JAX|abstract array", str(error)):
            raise ProgramError(NOT_FOR_JAX) from error
        if names := [name for name, value in arguments.items() if _is_blamed(value, error)]:
            raise ArgumentError(
                f"{' or '.join(names)} is a {type(arguments[names[0]]).__name__}, and {signature.name} fails on it "
                f"({error}); where it needs an array, pass one, or gw.Spec(shape, dtype) to compile without"
            ) from error
        raise


def _is_blamed(value: Any, error: AttributeError | TypeError) -> bool:
    """Whether the argument is a list, a tuple or a dict that the error is about."""
    if not branch_of(value):
        return False
    if isinstance(error, AttributeError):
        return error.obj is value
    # A TypeError names only the type, so suspect just what holds numbers alone, as a shape or an array's data does.
    holds_numbers = {type(each) for each in leaves(value)} == {Number}
    return holds_numbers and type(value).__name__ in re.findall(r"\w+", str(error))
