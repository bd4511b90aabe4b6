"""As a forked kernel's last import, it does the work of `Kernel.warm_up` once, and not in each kernel."""

import gc

gc.collect()
gc.freeze()
