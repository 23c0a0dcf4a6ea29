"""A mypy plugin that removes unused overloads from NumPy's stubs.

mypy infers every argument again for each overload, and NumPy declares up to 80 per operator or ufunc, so one nested
expression can take seconds. The general overloads remain, and still reject invalid operands.
"""

import re

from mypy.nodes import Decorator, OverloadedFuncDef
from mypy.plugin import Plugin

RANK_SPECIFIC = re.compile(r"\b_([0-4]D|JustND)\b")  # Special cases by rank, which the array aliases of h3dnet omit.
UNUSED_DTYPE = re.compile(r"complex\d+|timedelta64|datetime64|object_|StringDType|str_|bytes_|void|float16|uint64")
FOREIGN_ARRAY = re.compile(r"_CanUfunc|_CanArrayUFunc")  # Other libraries' arrays that define __array_ufunc__.


def is_unused(overload):
    if not isinstance(overload, Decorator) or not (signature := overload.func.unanalyzed_type or overload.func.type):
        return False
    return bool(
        RANK_SPECIFIC.search(str(signature.arg_types[0]))
        or UNUSED_DTYPE.search(str(signature.ret_type))
        or FOREIGN_ARRAY.search(str(signature.arg_types))
    )


def remove_unused_overloads(context):
    for method in context.cls.defs.body:
        if isinstance(method, OverloadedFuncDef):
            overloads = [overload for overload in method.unanalyzed_items if not is_unused(overload)]
            if len(overloads) > 1:
                method.unanalyzed_items = overloads


class NumpyPlugin(Plugin):
    def get_customize_class_mro_hook(self, fullname):
        """Use this hook because it runs before mypy analyses the class body."""
        is_overloaded = fullname == "numpy.ndarray" or fullname.startswith("numpy._core.umath._ufunc_")
        return remove_unused_overloads if is_overloaded else None


def plugin(version):
    return NumpyPlugin
