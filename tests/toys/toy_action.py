"""A whole `Action` in one file: remove the variables behind any finding."""

from nbmem.actions import Action, changes


class RemoveHolders(Action):
    @classmethod
    def offer(cls, snapshot, buffers):
        roots = [root for owner in snapshot.users_of(buffers) for root in snapshot.heap.roots_of[owner]]
        label = f"Remove {' and '.join(root.path for root in roots)}"
        return cls(label, [changes.drop_root(root) for root in roots]) if roots else None
