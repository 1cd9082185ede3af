"""Lets SGLang import on a host with no CUDA, by putting empty modules in place of its kernel package.

Any name can be imported from them, and calling one raises. On a CPU, SGLang calls none.
"""

import sys
import sysconfig
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

_PACKAGE = "sgl_kernel"


class _Empty(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)

        def kernel(*arguments, **options):
            raise NotImplementedError(f"{self.__name__}.{name} needs CUDA")

        return kernel


class _Importer:
    def find_spec(self, name, path=None, target=None):
        if name == f"{_PACKAGE}.scalar_type":  # plain Python, which is used at import
            return PathFinder.find_spec(name, [f"{sysconfig.get_path('purelib')}/{_PACKAGE}"])
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] == _PACKAGE else None

    def create_module(self, spec):
        return _Empty(spec.name)

    def exec_module(self, module):
        pass


sys.meta_path.insert(0, _Importer())
