"""`%mempark`: move a variable's tensors to RAM or to disk, and bring them back when they are used.

Every move starts from a new snapshot. `selection` finds in it all the tensors on each storage, and the
storages that must stay. The snapshot holds the storages, so `transfer` only moves them once it is closed.
`Parking`, in `manager`, decides when: on request, before code that mentions what is parked, or when a parked
module is called. The only lasting state is a mark on each parked storage, and the names that were parked.

A parked tensor is an ordinary one on the CPU. If nbmem misses a use of it, torch computes with the right
values or complains about the device.
"""
