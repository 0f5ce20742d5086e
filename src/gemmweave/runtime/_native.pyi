def launch(
    driver: int,
    recipe: int,
    rows: int,
    batches: int,
    strides: bytes,
    values: list[int | float],
    stream: int,
    /,
) -> int: ...
def read_dlpack(capsule: object, /) -> tuple[int, tuple[int, ...], tuple[int, ...] | None, int, int]: ...
