"""C++ names for the user's names. No user text reaches generated code except through here."""

import re
from collections.abc import Hashable

# C++'s keywords, lower-case macros of common headers, and the names that generated code uses itself.
RESERVED = frozenset(
    """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t class
    co_await co_return co_yield compl concept const const_cast consteval constexpr constinit continue decltype
    default delete do double dynamic_cast else enum explicit export extern false float for friend goto if inline
    int long mutable namespace new noexcept not not_eq nullptr operator or or_eq private protected public register
    reinterpret_cast requires restrict return short signed sizeof static static_assert static_cast struct switch
    template this thread_local throw true try typedef typeid typename typeof union unsigned using virtual void
    volatile wchar_t while xor xor_eq
    assert errno linux main offsetof stderr stdin stdout unix
    angles at column gw p params plan results row size tiles walk
    """.split()  # noqa: SIM905
)


def identifier(text: str) -> str:
    """Lower-case ASCII, which keeps clear of macros and of the generated types' names."""
    name = "_".join(re.findall("[a-z0-9]+", text.lower()))[:48].rstrip("_")
    return name if name[:1].isalpha() else f"v{name}"


def comment(text: str) -> str:
    """One line that cannot end its comment or swallow the next line."""
    return "// " + "".join(each if " " <= each <= "~" and each not in "\\?" else "_" for each in text)


class Names:
    """Gives each thing in one file a name of its own."""

    def __init__(self) -> None:
        self._names: dict[Hashable, str] = {}
        self._taken = {type_name(name) for name in RESERVED}

    def give(self, thing: Hashable, wish: str) -> str:
        if thing not in self._names:
            stem = name = identifier(wish)
            count = 1
            while type_name(name) in self._taken:
                count += 1
                name = f"{stem}_{count}"
            self._names[thing] = name
            self._taken.add(type_name(name))
        return self._names[thing]

    def __getitem__(self, thing: Hashable) -> str:
        return self._names[thing]


def type_name(name: str) -> str:
    return name.title().replace("_", "")
