"""What a command returned and printed."""

import re
from typing import NamedTuple


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    def line(self, label):
        return re.search(rf"^{label} +(.*)$", self.out, re.MULTILINE)[1]
