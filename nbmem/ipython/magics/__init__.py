"""The magics. They parse, call the session and display; nothing else."""

from nbmem.ipython.magics.freeing import MemoryFreeing
from nbmem.ipython.magics.running import MemoryRunning
from nbmem.ipython.magics.showing import MemoryShowing

FAMILIES = MemoryFreeing, MemoryRunning, MemoryShowing
