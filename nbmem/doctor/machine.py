"""What the doctor says about the machine: versions, the limit on RAM, and torch's private names."""

from __future__ import annotations

import importlib.metadata
import operator
import platform
import sys
import sysconfig
from collections.abc import Iterator
from types import SimpleNamespace

import torch

from nbmem.devices.host.limits import nearest_that_kills
from nbmem.doctor.rows import Row
from nbmem.session import session
from nbmem.wording import size

_PACKAGES = ("ipython", "ipykernel", "ipywidgets", "psutil", "nvidia-ml-py", "numpy")
# By what depends on them. A test checks that every private name of torch's that nbmem uses is here.
PRIVATE_NAMES = {
    "sizes and holders": """
        torch._C.TensorBase._base torch._C.TensorBase._use_count torch._C.TensorBase._indices
        torch._C.TensorBase._values torch._C.StorageBase._cdata torch._C.StorageBase._get_filename
        torch._C._storage_Use_Count""",
    "keeping dispatch modes out of a report": "torch._C._DisableTorchDispatch",
    "autograd graphs": """
        node._raw_saved_result node._sequence_nr torch._C._FunctionBase torch._C._functions
        torch._C._autograd.SavedTensor.data torch._C._autograd._get_sequence_nr
        torch.autograd._unsafe_preserve_version_counter""",
    "models and hooks": """
        module._modules module._parameters module._buffers module._forward_hooks module._forward_pre_hooks
        module._backward_hooks module._backward_pre_hooks module._wrapped_call_impl
        torch._C.TensorBase._backward_hooks torch._C.TensorBase._post_accumulate_grad_hooks""",
    "undo and parking": "torch.Tensor._make_subclass torch._C._set_conj torch._C._set_neg",
    "the guard": "torch._C._current_graph_task_id scaler._per_optimizer_states",
    "%%memfit and --lines": """
        torch.utils._python_dispatch torch._compile torch._C.TensorBase._version
        torch._C._autograd._unsafe_set_version_counter""",
}
PRIVATE_NAMES_OF_CUDA = {
    "telling which GPUs are in use": "torch._C._cuda_hasPrimaryContext",
    "the allocator's settings": "torch._C._accelerator_getAllocatorSettings",
    "sizes of workspaces": "torch._C._cuda_getCublasWorkspaceSize torch._C._cuda_getCublasLtWorkspaceSize",
    "exact peaks": """
        torch._C._cuda_isHistoryEnabled torch.cuda.memory._record_memory_history
        torch.cuda.memory._snapshot""",
    "emptying the cache of pinned RAM": "torch._C._host_emptyCache",
}


def describe() -> Iterator[Row]:
    threading = ", free-threaded" if sysconfig.get_config_var("Py_GIL_DISABLED") else ""
    builds = {"CUDA": torch.version.cuda, "ROCm": torch.version.hip}
    built_for = "".join(f", built for {name} {version}" for name, version in builds.items() if version)
    limit = nearest_that_kills(session.ram.limits())
    facts = {
        "nbmem": sys.modules["nbmem"].__version__,
        "System": platform.platform(),
        "Python": f"{platform.python_implementation()} {platform.python_version()}{threading}",
        "torch": f"{torch.__version__}{built_for}",
        "Packages": ", ".join(f"{name} {_version(name)}" for name in _PACKAGES),
        "Limit on RAM": f"{size(limit.total)} ({limit.name}), with {size(limit.room)} left",
    }
    yield from (Row("", name, note=text) for name, text in facts.items())
    yield from (Row("", "Missing private API", note=each) for each in list(_missing_names()) or ["none"])


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "absent"


def _missing_names() -> Iterator[str]:
    node = torch.ones(1, requires_grad=True).exp().grad_fn
    samples = SimpleNamespace(
        torch=torch, node=node, module=torch.nn.Module(), scaler=torch.GradScaler("cpu")
    )
    needed = PRIVATE_NAMES | (PRIVATE_NAMES_OF_CUDA if torch.backends.cuda.is_built() else {})
    for purpose, names in needed.items():
        for name in names.split():
            try:
                operator.attrgetter(name)(samples)
            except AttributeError:
                yield f"{name}, for {purpose}"
