"""Gives the drop-in replacements the import names of their originals."""

import sys
import warnings
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType

from . import _alt_cuda_corr, _msda_extension, dcnv4, spatial_correlation_sampler

# The modules that each package has, parents first, and whose names all of them get.
_PACKAGES = {
    "spatial_correlation_sampler": (spatial_correlation_sampler, ["spatial_correlation_sampler"]),
    "DCNv4": (
        dcnv4,
        [
            *("functions", "functions.dcnv4_func", "functions.flash_deform_attn_func"),
            *("modules", "modules.dcnv4", "modules.flash_deform_attn"),
        ],
    ),
    "MultiScaleDeformableAttention": (_msda_extension, []),
    "alt_cuda_corr": (_alt_cuda_corr, []),
}
_ORIGIN = "matchops.compat.install"


def _register(name: str, source: ModuleType) -> None:
    module = module_from_spec(ModuleSpec(name, None, origin=_ORIGIN, is_package=True))
    vars(module).update({key: getattr(source, key) for key in (*source.__all__, "__doc__")})
    sys.modules[name] = module
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)


def install() -> None:
    """Let code that cannot be edited import matchops under the names of four packages.

    They are ``spatial_correlation_sampler``, ``DCNv4``, ``MultiScaleDeformableAttention`` and
    ``alt_cuda_corr``. Call it before that code is imported. It holds for this process, whether or
    not the originals are installed, and writes no file. Calling it again does nothing.
    """
    for name, (source, children) in _PACKAGES.items():
        if (present := sys.modules.get(name)) is not None:
            if getattr(present.__spec__, "origin", None) == _ORIGIN:
                continue
            warnings.warn(
                f"install: {name} has been imported already, and what imported it keeps the "
                "original. Call matchops.compat.install() before those imports",
                stacklevel=2,
            )
        for path in name, *(f"{name}.{child}" for child in children):
            _register(path, source)
