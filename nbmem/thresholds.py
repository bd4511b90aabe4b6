"""The numbers behind nbmem's judgements, each with its reason.

`Nbmem.threshold`, the smallest finding that is shown, is a setting. Limits that only bound the work of one
function, such as chunk sizes and rows in a table, stay beside that function.
"""

from __future__ import annotations

from nbmem.wording import GIB, KIB, MIB

# Rules: counts of cells. Cells that only ask nbmem something do not count.
IDLE_CELLS = 5  # A model, an optimizer or a loss in use often sits out a few cells of plotting.
IDLE_FUNCTION_CELLS = 3  # A function may be defined a cell or two before its first call.
FILLING_CELLS = 2  # A hook, default argument or class attribute that grows twice is accumulating.
GROWING_CELLS = 3  # Two cells that add to a container are often just "train" and "validation".
DATASET_USES = 2  # A container that two cells have used without adding to it is a finished dataset.

# Rules: counts and shares.
TRIAL_MODELS = 3  # Two models of one class may be a teacher and a student.
RECORDS_PER_HOOK = 4  # A hook that only keeps its latest result has a few buffers at most.
PASSES = 3  # Two forward passes are often a real and a fake batch, or the halves of a pair.
MANY_PASSES = 8  # Fewer may well be added up for one backward, as views of a sample or tasks are.
LIBRARY_TABLES = 16 * MIB  # Libraries have tables of their own up to this size, such as colour maps.
SLICE_SHARE = 1 / 2  # Copying a larger part of a buffer would save less than it takes.
SMALL_OUTPUT_SHARE = 1 / 8  # Outputs under this share of the threshold are worth more than their memory.
LOOSE_WEIGHTS_SHARE = 1 / 3  # A model's weights are about half of its size once it has gradients.
DROPPED_NAME_SHARE = 1 / 10  # A name that reached less of a finding's memory does not explain it.
CELL_SHARE = 1 / 50  # A cell that made less than this of the average cell's bytes only added an odd tensor.
NOTICEABLE_WORKERS = 32 * MIB  # A few workers take this much by only running.
SUGGESTED_FILL = 0.8  # A suggested bound for a container leaves a fifth of the room for other things.

# Notes and caches.
NOTICEABLE_CACHE = 32 * MIB  # Allocators always have some slack.
NOTICEABLE_UNTRACKED_RAM = 48 * MIB  # Plots and first calls into a library take tens of MiB.
UNTRACKED_RAM_STEP = 16 * MIB  # Smaller changes in RAM are mostly the allocator's.
UNEXPLAINED_SHARE = 1 / 4  # With this much unexplained, beside what was found, "no leaks" would mislead.
LEAST_MEASURED = 8 * MIB  # Less growth than this is not charged to a native object.
ESTIMATE_ERROR = 1 / 4  # The scan after a cell takes few samples, so its estimates may be this far off.
MOST_OVERHEAD = 1.25  # A tensor or an autograd node may take this many times its `Reader.overhead`.
IMPORT_ERROR = 1 / 10  # Imports are measured by samples, which may miss this much of them.
RAM_PER_IMPORT = 512 * KIB  # Imports take less than this for each module, on average.
RAM_PER_EARLIER_IMPORT = 192 * KIB  # This is typical, and stands in for imports that nbmem did not see.
RAM_NOISE_FACTOR = 4  # The resident size wanders, so `%memtrack on` waits for this many times the threshold.

# Snapshots, and the scan after each cell. Budgets are counts of references; see docs/performance.md.
WORTH_EXPLAINING = 256 * KIB  # Each step of the backward walk is a pass over the whole heap.
WORTH_A_HEAP_SEARCH = 4 * MIB  # So is a search for tensors or arrays that no name reaches.
UNSEARCHED_SHARE = 1 / 50  # The first search for arrays is left out if they can have no more of RAM.
NUMBERED_GRAPH_NODES = 5000  # This many autograd nodes show the graphs' shape. The rest are batched.
CELL_NOISE = 128 * KIB  # IPython itself allocates up to this much for a cell.
CELL_BUDGET = 24_000  # It covers BERT-base with Adam's state.
CELL_BUDGET_PER_SECOND = 20_000  # After a long cell, the scan may take about 2% of the cell's time.
MOST_CELL_BUDGET = 1_000_000  # Nobody should wait more than a second for the scan.
NEW_MODEL_BUDGET = 250_000  # Explaining a later `del model` takes knowing all of the model once.
MANY_BUFFERS = 150  # A name with this many is scanned last, so that it leaves budget for the others.

# Out-of-memory errors.
SIGNIFICANT_SHARE = 0.05  # Freeing less of what is in use may cover one request, but the next will fail.
UNKNOWN_REQUEST_FACTOR = 3  # When the size of the request is unknown, it takes this many times that share.
CAUSE_SHARE = 1 / 3  # What is smaller than this, compared with the rest, is not the main cause.
EARLIER_TRIALS = 2  # A single other model of its class may be a teacher or a moving average.
MANY_RESULTS = 8  # Fewer tensors in one variable may be the working memory of one step.
PARKED_SHARE = 0.9  # Parking is advised in place of a cleanup if it makes this much of the same room.
LARGEST_CONTEXT = GIB  # A GPU's driver takes up to this much for the process itself.
OTHERS_SHARE_OF_RAM = 1 / 3  # The system and the browser always take a part of RAM.
OTHERS_SHARE_OF_A_GPU = 1 / 10  # A desktop takes less than this of a GPU.
SPILL_HEADROOM = 0.03  # The Windows driver starts to use RAM a little before the GPU is full.

# Other processes.
NOTICEABLE_NEIGHBOR = 64 * MIB  # Smaller processes are the desktop's and the system's.

# Parking.
LEAST_ON_DISK = 64 * KIB  # Each storage on disk takes a file and a mapping, which smaller ones are not worth.
MOST_ON_DISK = 30_000  # Linux allows a process 65,530 mappings, and malloc needs some of them.

# The guard.
STOP_SECONDS = 0.25  # Stopping a cell takes this long, since it must first return from its C code.
BURST_SECONDS = 10  # A loop that allocated quickly this recently is likely to do so again.
BRIEF_CELL_SECONDS = 0.5  # A cell that has run for less is not yet stopped for what workers do.
LEAST_GROWTH = 4 * MIB  # Less than this within a cell is noise.
LEAST_GAIN = MIB // 4  # A cell that keeps less than this has added nothing.
WARNING_SHARE = 0.65  # From this share of the limit on, a warning still leaves time to react.
WARNING_SHARE_AFTER_A_CELL = 0.7  # Between cells nothing is running, so the warning can come later.
LEAST_MARGIN_SHARE = 0.03  # Even slow growth is stopped with this share of the limit left...
AMPLE_MARGIN = 256 * MIB  # ...or with this much, on a large machine.
MOST_MARGIN_SHARE = 0.08  # A job that levels off at 90% of the limit is never stopped.
ROOM_AFTER_A_STOP = 32 * MIB  # The traceback and the explanation need this much.
