"""Gives the drop-in replacements the import names of their originals."""

import sys
import warnings
from collections.abc import Sequence
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any, NoReturn

from . import (
    _alt_cuda_corr,
    _chamfer_3d_extension,
    _chamfer_extension,
    _corr_sampler,
    _emd_cuda_extension,
    _emd_extension,
    _mmcv_extension,
    _msda_extension,
    _pointnet2_extension,
    dcnv4,
    emd,
    knn_cuda,
    pointnet2,
    pytorch3d,
    simple_knn,
    spatial_correlation_sampler,
)

# The packages that are replaced whole: their modules, parents first, and whose names each gets.
_WHOLE: dict[str, dict[str, ModuleType]] = {
    "spatial_correlation_sampler": dict.fromkeys(
        ["", ".spatial_correlation_sampler"], spatial_correlation_sampler
    ),
    "DCNv4": dict.fromkeys(
        [
            *("", ".functions", ".functions.dcnv4_func", ".functions.flash_deform_attn_func"),
            *(".modules", ".modules.dcnv4", ".modules.flash_deform_attn"),
        ],
        dcnv4,
    ),
    "MultiScaleDeformableAttention": {"": _msda_extension},
    "alt_cuda_corr": {"": _alt_cuda_corr},
    "corr_sampler": {"": _corr_sampler},
    "emd_cuda": {"": _emd_cuda_extension},
    "pointnet2_ops": {
        **dict.fromkeys(["", ".pointnet2_utils", ".pointnet2_modules"], pointnet2),
        "._ext": _pointnet2_extension,
    },
    "knn_cuda": {"": knn_cuda},
    "simple_knn": dict.fromkeys(["", "._C"], simple_knn),
}
# Names that a user's own code may have, and packages that are replaced in part. None is a package
# that only holds others.
_IF_MISSING: dict[str, ModuleType | None] = {
    "chamfer": _chamfer_extension,
    "chamfer_3D": _chamfer_3d_extension,
    "emd": _emd_extension,
    "groundingdino._C": _msda_extension,
    "metrics.StructuralLosses": None,
    "metrics.StructuralLosses.match_cost": emd,
    "metrics.StructuralLosses.nn_distance": emd,
    "mmcv._ext": _mmcv_extension,
    "pointnet2": None,
    "pointnet2._ext": _pointnet2_extension,
    "pytorch3d": None,
    **{
        f"pytorch3d.{path}": pytorch3d
        for path in (
            *("loss", "loss.chamfer", "ops"),
            *("ops.ball_query", "ops.knn", "ops.sample_farthest_points"),
        )
    },
}
# Of those, the ones whose originals have more names, each with what has them all.
_IN_PART = {"groundingdino._C": "GroundingDINO", "mmcv._ext": "mmcv", "pytorch3d": "pytorch3d"}
_PACKAGE = "pytorch3d"  # which also has more modules
_ORIGIN = "matchops.compat.install"


def _is_ours(module: ModuleType | None) -> bool:
    return getattr(getattr(module, "__spec__", None), "origin", None) == _ORIGIN


def _fill(module: ModuleType, source: ModuleType) -> None:
    for name in *source.__all__, "__doc__", "__version__":
        if hasattr(source, name):
            setattr(module, name, getattr(source, name))


def _original_of(name: str) -> str | None:
    return next(
        (whole for part, whole in _IN_PART.items() if f"{name}.".startswith(f"{part}.")), None
    )


def _loads(spec: ModuleSpec) -> bool:
    """A compiled module does not, if it was built for another torch."""
    if not isinstance(spec.loader, ExtensionFileLoader):
        return spec.loader is not None
    try:
        module_from_spec(spec)
    except ImportError:
        return False
    return True


class _Lacking(type):
    """The type of a name that matchops does not replace. It can be imported, but not used."""

    def _refuse(cls, *_: Any, **__: Any) -> NoReturn:
        original = _original_of(cls.__name__)
        raise NotImplementedError(
            f"{cls.__name__} is not among the names that matchops.compat.install() supplies. "
            f"Install the compiled {original}, which install() then leaves alone"
        )

    __call__ = _refuse

    def __getattr__(cls, name: str) -> Any:
        return _lacking(cls.__name__, name)


def _lacking(owner: str, name: str) -> _Lacking:
    if name.startswith("_"):
        raise AttributeError(f"{owner} has no attribute {name!r}")
    return _Lacking(f"{owner}.{name}", (), {})


class _LastResort(MetaPathFinder, Loader):
    """Supplies what no other finder has at the time of the import, so a folder may join
    ``sys.path`` after ``install``. A folder without ``__init__.py``, such as one with the sources
    of an extension that was never built, is no module of its own: ours keeps what is inside it."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.startswith(f"{_PACKAGE}."):
            known = _is_ours(sys.modules.get(_PACKAGE))
        else:
            known = name in _IF_MISSING
        if not known:
            return None
        others = (f for f in sys.meta_path if f is not self and hasattr(f, "find_spec"))
        theirs = next(filter(None, (f.find_spec(name, path, target) for f in others)), None)
        if theirs and _loads(theirs):
            return theirs
        ours = ModuleSpec(name, self, origin=_ORIGIN, is_package=True)
        if theirs:
            ours.submodule_search_locations = theirs.submodule_search_locations
        return ours

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        for path in _IF_MISSING if name == _PACKAGE else ():
            if path.startswith(f"{name}."):
                __import__(path)
        if _original_of(name):
            vars(module)["__getattr__"] = partial(_lacking, name)
        if source := _IF_MISSING.get(name):
            _fill(module, source)
        if name == _PACKAGE:  # where a function has the name of its module, the function wins
            _fill(module.ops, pytorch3d)


_LAST_RESORT = _LastResort()


def install() -> None:
    """Let code that cannot be edited import matchops under the names of the packages it replaces.

    ``spatial_correlation_sampler``, ``DCNv4``, ``MultiScaleDeformableAttention``,
    ``alt_cuda_corr``, ``corr_sampler``, ``emd_cuda``, ``pointnet2_ops``, ``knn_cuda`` and
    ``simple_knn`` are replaced whether or not they are installed. ``chamfer``, ``chamfer_3D``,
    ``emd``, ``pointnet2._ext``, ``pytorch3d``, ``mmcv._ext``, ``groundingdino._C`` and PointFlow's
    ``metrics.StructuralLosses`` are supplied only where they cannot be imported.

    Call it before that code is imported. It holds for this process, and writes no file. Calling it
    again does nothing.
    """
    for package, modules in _WHOLE.items():
        if _is_ours(present := sys.modules.get(package)):
            continue
        if present is not None:
            warnings.warn(
                f"install: {package} has been imported already, and what imported it keeps the "
                "original. Call matchops.compat.install() before those imports",
                stacklevel=2,
            )
        for suffix, source in modules.items():
            name = package + suffix
            module = module_from_spec(ModuleSpec(name, None, origin=_ORIGIN, is_package=True))
            _fill(module, source)
            sys.modules[name] = module
            if suffix:
                parent, _, child = name.rpartition(".")
                setattr(sys.modules[parent], child, module)
    if _LAST_RESORT not in sys.meta_path:
        sys.meta_path.insert(0, _LAST_RESORT)
