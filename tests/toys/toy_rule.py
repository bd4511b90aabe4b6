"""A whole `Rule` in one file."""

from nbmem.actions import remedies
from nbmem.libraries.torch import tensors
from nbmem.rules import Diagnosis, Priority, rule


@rule(Priority.GROWING, "doubles")
def find_doubles(snapshot):
    """A variable with 8 bytes for each number.

    In [1]: data = torch.ones(2**20, dtype=torch.float64)
    """
    for node in snapshot.tensors & snapshot.user_nodes:
        if tensors.field(snapshot.objects[node], "dtype").itemsize == 8:
            name, remedy = snapshot.paths.to(node), remedies.let_go(snapshot, {node})
            summary = f"`{name}` has 8 bytes for each number."
            yield Diagnosis.with_remedy("doubles", "suspect", name, summary, remedy)
