def launch(
    driver: int,
    recipe: int,
    rows: int,
    batches: int,
    strides: bytes,
    values: list[int | float],
    stream: int,
    workspace: int,
    workspace_bytes: int,
    /,
) -> int: ...
def workspace_bytes(recipe: int, rows: int, batches: int, /) -> int: ...
def read_dlpack(capsule: object, /) -> tuple[int, tuple[int, ...], tuple[int, ...] | None, int, int]: ...
