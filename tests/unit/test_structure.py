"""What keeps a new library or device to one file: where each kind of knowledge may live."""

import ast
import graphlib
import re
from pathlib import Path

import torch

import nbmem
from nbmem.doctor import machine

PACKAGE = Path(nbmem.__file__).parent
SOURCES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    ): path.read_text()
    for path in PACKAGE.rglob("*.py")
}


def imported(source):
    """Every import counts, those inside functions and for type checking too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            whole = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in SOURCES else node.module for name in whole)


def private_names_of_torch():
    layer = torch.nn.Linear(1, 1)
    objects = [torch, torch._C, torch._C._autograd, torch.cuda.memory, torch.utils, torch.autograd]
    objects += [layer, layer.weight, layer.weight.untyped_storage(), layer.weight.exp().grad_fn]
    objects += [torch.optim.Adam(layer.parameters()), torch.amp.GradScaler("cpu")]
    return {name for obj in objects for name in dir(obj) if re.fullmatch(r"_[^_].*", name)}


def foreign_names(source):
    """The attributes that the code reads from objects other than `self` or a finding, or by name."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") not in ("self", "finding"):
            yield node.attr
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from node.value.split(".")


def test_only_libraries_devices_fitting_and_the_doctor_know_cuda_or_torchs_private_names():
    private = private_names_of_torch()
    knowing = {
        name: {*re.findall("(?i)cuda", source), *private.intersection(foreign_names(source))}
        for name, source in SOURCES.items()
    }
    assert {"cuda", "_C"} <= knowing["nbmem.devices.cuda"] and "_modules" in knowing[
        "nbmem.libraries.torch.models"
    ]
    allowed = "nbmem.libraries", "nbmem.devices", "nbmem.fitting", "nbmem.doctor"
    assert {name: found for name, found in knowing.items() if found and not name.startswith(allowed)} == {}


def test_the_doctor_looks_for_every_private_name_that_nbmem_uses():
    used = private_names_of_torch() & {name for each in SOURCES.values() for name in foreign_names(each)}
    listed = " ".join([*machine.PRIVATE_NAMES.values(), *machine.PRIVATE_NAMES_OF_CUDA.values()])
    # Looking for `_dynamo` would import it, which takes seconds.
    assert used - set(re.findall(r"\w+", listed)) <= {"_dynamo"}


def test_there_is_no_import_cycle():
    modules = {name: set(imported(source)) & SOURCES.keys() for name, source in SOURCES.items()}
    graphlib.TopologicalSorter(modules).prepare()
    packages = {}
    for name, others in modules.items():
        top = name.split(".")[:2][-1]
        packages.setdefault(top, set()).update({other.split(".")[:2][-1] for other in others} - {top})
    graphlib.TopologicalSorter(packages).prepare()


def test_no_submodule_hides_a_public_name():
    assert not {f"nbmem.{name}" for name in nbmem.__all__} & SOURCES.keys()
