"""The keys of a config, their defaults and the rules between them."""

import json
import os
import re
from pathlib import Path

from gemmweave.errors import ConfigError
from gemmweave.frontend.config.chain import ACTIVATIONS, Chain, EpilogueArg, Layer
from gemmweave.frontend.config.document import Entry, read_document
from gemmweave.ir.dtypes import DTYPE_NAMES, DTYPES, DType

VERSION = 1
MAX_LAYERS = 64
MAX_WIDTH = 1 << 20
MAX_ROWS = (1 << 31) - 1024

LAYER_KEYS: dict[str, object] = {
    "mnk": None,
    **dict.fromkeys(("A_tp", "B_tp", "C_tp", "Acc_tp"), "fp16"),
    "A_format": "Row",
    "B_format": "Col",
    "C_format": "Row",
    "epilogue": {},
}
ORDERS = {"Row": "row", "Col": "col", "RowMajor": "row", "ColumnMajor": "col", "Column": "col"}
C_TYPES = ("float", "double", "half", "int")


def read_config(path: str | os.PathLike[str]) -> Chain:
    if not isinstance(path, str | os.PathLike):
        raise ConfigError(f"the config is a {type(path).__name__}; give the path of a JSON file")
    document = read_document(path)
    entries = _layer_entries(document)
    if not 1 <= len(entries) <= MAX_LAYERS:
        document.fail(f"found {len(entries)} layers; a config has at least 1, and the limit is {MAX_LAYERS}")
    try:
        return Chain(Path(path).stem, _layers(entries))
    except ConfigError as error:
        if names := _order_in_example44(document):
            raise ConfigError(
                f"{error}. The layers chain only with their names sorted as text, as example 44 runs them: "
                f"{', '.join(names)}. Here names go in the file's order and numbers in numeric order, "
                "so number the layers from 0 in the order that you mean"
            ) from None
        raise


def _layers(entries: list[Entry]) -> tuple[Layer, ...]:
    layers: list[Layer] = []
    taken: set[str] = set()
    for entry in entries:
        layers.append(_layer(entry, layers, taken))
    return tuple(layers)


def _order_in_example44(document: Entry) -> list[str]:
    """The layers' names sorted as text, or none if they do not chain in that order."""
    if not document.is_object:
        return []
    members = {name: value for name, value in document.value if name.strip().lower() != "version"}
    try:
        _layers([document.child(name, members[name]) for name in sorted(members)])
    except ConfigError:
        return []
    return [json.dumps(name) for name in sorted(members)]


def _layer_entries(document: Entry) -> list[Entry]:
    if document.is_list:
        return document.items("a list of layers")
    if not document.is_object:
        document.expected('an object with an entry for each layer, such as {"0": {"mnk": [1024, 64, 32]}}')
    members = document.members()
    if (version := members.pop("version", None)) and version.integer(1, 1 << 31) > VERSION:
        version.fail(f"this gemmweave reads configs up to version {VERSION}; upgrade it")
    if "mnk" in members and members["mnk"].is_list:
        members["mnk"].fail('this key belongs inside a layer, as in {"0": {"mnk": [1024, 64, 32]}}')
    numbered: dict[int, Entry] = {}
    for name, entry in members.items():
        if re.fullmatch("[0-9]{1,18}", name) and numbered.setdefault(int(name), entry) is not entry:
            entry.fail(f"layer {int(name)} appears twice; remove one")
    # Numbered layers take the numbered places in numeric order. Named ones stay where they are.
    places = {id(entry) for entry in numbered.values()}
    in_order = (numbered[number] for number in sorted(numbered))
    return [next(in_order) if id(entry) in places else entry for entry in members.values()]


def _layer(entry: Entry, before: list[Layer], taken: set[str]) -> Layer:
    """Reads a layer, and checks it against those before. Its parameters' names are added to `taken`."""
    fields = entry.fields(LAYER_KEYS)
    if fields["mnk"].value is None:
        entry.fail("the key mnk is missing; give [M, N, K]")
    m, n, k = fields["mnk"].items("[M, N, K]", count=3)
    epilogue = fields["epilogue"].fields({"tp": "Identity", "bias": {}, "args": []})
    bias = epilogue["bias"].fields({"addbias": False, "bias_tp": "vec"})
    bias_kind = bias["bias_tp"].word({"vec": "vec", "mat": "mat"})
    arg_entries = epilogue["args"].items("a list of [C type, name, value]")
    _dtype(fields["Acc_tp"])  # a minimum: sums are always fp32
    layer = Layer(
        index=len(before),
        m=m.integer(0, MAX_ROWS),
        n=n.integer(1, MAX_WIDTH),
        k=k.integer(1, MAX_WIDTH),
        input_type=_dtype(fields["A_tp"]),
        weight_type=_dtype(fields["B_tp"]),
        output_type=_dtype(fields["C_tp"]),
        input_order=fields["A_format"].word(ORDERS, ("Row", "Col")),
        weight_order=fields["B_format"].word(ORDERS, ("Row", "Col")),
        output_order=fields["C_format"].word(ORDERS, ("Row", "Col")),
        activation=epilogue["tp"].word({name: name for name in ACTIVATIONS}),
        bias=bias_kind if bias["addbias"].flag() else None,
        args=tuple(map(_epilogue_arg, arg_entries)),
    )
    _check_types(layer, fields)
    if before and layer.k != before[-1].n:
        k.fail(f"K is {layer.k}, but the previous layer's N is {before[-1].n}; they must be equal")
    if before and layer.input_type is not (given := before[-1].output_type):
        fields["A_tp"].fail(f"{layer.input_type} differs from the previous layer's C_tp, {given}; they must be equal")
    for name in (*layer.weights, *layer.biases, *(name for name, _ in layer.keywords)):
        if name in taken:
            epilogue["args"].fail(f"two parameters would be called {name}; rename the arg")
        taken.add(name)
    return layer


def _dtype(entry: Entry) -> DType:
    return entry.word(DTYPE_NAMES, [dtype.name for dtype in DTYPES])


def _check_types(layer: Layer, fields: dict[str, Entry]) -> None:
    a, b = layer.input_type, layer.weight_type
    if a is not b and not (a.is_fp8 and b.is_fp8):
        fields["B_tp"].fail(f"{b} does not go with A_tp {a}; they share one type or are both FP8")


def _epilogue_arg(entry: Entry) -> EpilogueArg:
    c_type, name, value = entry.items("[C type, name, value]", count=3)
    if not isinstance(name.value, str) or not re.fullmatch("[A-Za-z][A-Za-z0-9_]{0,62}", name.value.strip()):
        name.expected("a name of ASCII letters, digits and underscores that starts with a letter")
    return EpilogueArg(c_type.word({word: word for word in C_TYPES}), name.value.strip(), value.number())
