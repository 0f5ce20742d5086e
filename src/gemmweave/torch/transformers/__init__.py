"""gemmweave in transformers' models. After this import, a model takes `experts_implementation="gemmweave"`.

experts.py has those experts, linear.py the linear layers of an FP8 checkpoint, and fp8.py the format that both read.
"""

from gemmweave.torch.transformers.experts import register
from gemmweave.torch.transformers.linear import switch_linears

__all__ = ["register", "switch_linears"]

register()
