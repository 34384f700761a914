"""Stands aside for the package of this name that Headrace carries."""

import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec

from headrace.switch import PATH

_spec = PathFinder.find_spec(__name__, [str(PATH)])
sys.modules[__name__] = module_from_spec(_spec)
_spec.loader.exec_module(sys.modules[__name__])
