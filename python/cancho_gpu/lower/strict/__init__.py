"""The `strict` math tier: what makes a kernel's bits the same on every target.

`order` rewrites the tile IR before a back end sees it, and `operations` gives that back end its
functions and then rewrites its loop IR. The back ends themselves only keep to the form of product
that sums in order of k.
"""

from cancho_gpu.lower.strict.operations import make_reproducible, strict_library
from cancho_gpu.lower.strict.order import in_fixed_order

__all__ = ["in_fixed_order", "make_reproducible", "strict_library"]
