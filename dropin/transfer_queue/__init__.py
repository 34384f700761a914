"""Stands aside for the package of this name that Headrace carries."""

import sys
from importlib.util import module_from_spec

from headrace.switch import find_drop_in

_spec = find_drop_in()
sys.modules[__name__] = module_from_spec(_spec)
_spec.loader.exec_module(sys.modules[__name__])
