"""TensorFlow's tensors and variables, and so Keras' models; and the shuffle buffers of tf.data.

A variable's values are behind its handle, which is a tensor that has their shape. Other handles, such as an
iterator's, do not say what is behind them.
"""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from nbmem.devices import cuda
from nbmem.heap import Allocation, Extent, Reader, no_address, safe_access
from nbmem.heap.safe_access import attribute, is_instance, loaded
from nbmem.libraries import Library, PlannedBuffer, derives_from, is_from
from nbmem.libraries import numpy as arrays

_OPS = "tensorflow.python.framework.ops"
_DATA = "tensorflow.python.data.ops"
_BATCHING = ("_BatchDataset", "_ParallelBatchDataset", "_PaddedBatchDataset")


class TensorFlow(Library):
    module = "tensorflow.python.eager.context"

    def reader_for(self, cls: type) -> Reader | None:
        return EagerTensorReader() if derives_from(cls, _OPS, "EagerTensor") else None

    def describe(self, obj: Any) -> str | None:
        if self.length(obj) is None:
            return None
        return f"TensorFlow {obj.dtype.name} tensor {'x'.join(map(str, obj._shape_tuple()))}"

    def length(self, obj: Any) -> int | None:
        return int(obj._num_elements()) if is_instance(obj, _OPS, "EagerTensor") else None

    def is_opaque(self, cls: type) -> bool | None:
        # Graphs and functions are small, and TensorFlow's caches keep them.
        return False if is_from(cls, "tensorflow") else None

    def can_pickle(self, obj: Any) -> bool | None:
        if is_instance(obj, _OPS, "EagerTensor"):
            return obj.dtype.name not in ("resource", "variant")
        is_variable = is_instance(obj, "tensorflow.python.ops.resource_variable_ops", "ResourceVariable")
        return (
            True
            if is_variable or is_instance(obj, "keras.src.saving.keras_saveable", "KerasSaveable")
            else None
        )

    def namespaces(self, shell: Any) -> dict[str, object]:
        graph = attribute(loaded(_OPS, "_default_graph_stack"), "_global_default_graph")
        return {
            f"{self.module}._context": loaded(self.module, "_context"),
            "tf.compat.v1.get_default_graph()": graph,
        }

    def planned_buffers(self, obj: Any) -> Iterator[PlannedBuffer]:
        for dataset in _pipeline(obj):
            if is_instance(dataset, f"{_DATA}.shuffle_op", "_ShuffleDataset"):
                yield from _shuffle_buffer(
                    attribute(dataset, "_input_dataset"), attribute(dataset, "_buffer_size")
                )


def _pipeline(obj: Any) -> Iterator[Any]:
    """A dataset and those that it is made from, last first."""
    if is_instance(obj, f"{_DATA}.dataset_ops", "DatasetV2"):
        yield obj
        for source in obj._inputs():
            yield from _pipeline(source)


def _shuffle_buffer(source: Any, buffer_size: Any) -> Iterator[PlannedBuffer]:
    tf = loaded("tensorflow")
    if not is_instance(buffer_size, _OPS, "EagerTensor"):
        return  # It was made inside a `tf.function`.
    steps = takewhile(lambda each: safe_access.type_name(each) != "_UnbatchDataset", _pipeline(source))
    batching = (each for each in steps if safe_access.type_name(each) in _BATCHING)
    batch = next((int(attribute(each, "_batch_size")) for each in batching), None)
    item_bytes = 0
    for spec in tf.nest.flatten(source.element_spec):
        if type(spec) is tf.TensorSpec and spec.shape.rank is not None and spec.dtype != tf.string:
            # A batch's first dimension is not recorded, since the last batch may be smaller.
            shape: Any = [batch if not at and n is None else n for at, n in enumerate(spec.shape.as_list())]
            item_bytes += 0 if None in shape else math.prod(shape) * spec.dtype.size
    # A negative number stands for an unknown or endless dataset, or for a buffer that takes all of it.
    items = min((n for n in (int(buffer_size), int(source.cardinality())) if n >= 0), default=0)
    advice = "Shuffle before you batch" if batch else "Shuffle before the step that loads the data"
    yield PlannedBuffer(
        "shuffle buffer", items, item_bytes, f"batches of {batch:,}" if batch else "items", advice
    )


class EagerTensorReader(Reader):
    has_allocations, effort = True, 3

    def allocations(self, obj: Any) -> Iterator[Allocation]:
        gpu = re.search(r"device:GPU:(\d+)", obj.device)
        extent = Extent("cpu", no_address(obj), _nbytes(obj), own=True, pool=_pool_in_ram())
        if gpu:
            extent = extent._replace(device=cuda.device_name("gpu", int(gpu[1])), pool="TensorFlow")
        elif extent.nbytes and obj.dtype.name != "resource":
            with contextlib.suppress(BufferError, ValueError, TypeError):  # bfloat16 cannot be viewed.
                extent = extent._replace(
                    address=arrays.start_of(loaded("numpy").asarray(memoryview(obj))), own=False
                )
        if extent.nbytes:
            yield Allocation.at("weights" if obj.dtype.name == "resource" else "tensors", extent)

    def is_opaque(self, obj: Any) -> bool:
        return obj.dtype.name in ("resource", "string") and not _nbytes(obj)


def _pool_in_ram() -> str:
    """With oneDNN, which newer processors get by default, TensorFlow keeps the RAM that it has freed."""
    has_onednn = loaded("tensorflow.python.util._pywrap_util_port", "IsMklEnabled")
    return "TensorFlow" if has_onednn and has_onednn() else ""


def _nbytes(tensor: Any) -> int:
    dtype, shape = tensor.dtype, tensor._shape_tuple()
    if dtype.name == "resource" and tensor._handle_data is not None and tensor._handle_data.shape_and_type:
        values = tensor._handle_data.shape_and_type[0]
        dtype, shape = loaded("tensorflow").as_dtype(values.dtype), [max(0, n.size) for n in values.shape.dim]
    return 0 if dtype.name in ("resource", "variant", "string") else int(math.prod(shape) * dtype.size)
