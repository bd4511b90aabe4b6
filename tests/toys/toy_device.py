"""A whole `Backend` in one file, for an imaginary accelerator with a caching allocator."""

import re

from nbmem.devices import Backend, FailedAllocation, Ledger, Usage, cache_finding
from nbmem.records import Device

CAPACITY = 64 * 2**20


class Driver:
    """It stands for the accelerator's own library."""

    used = cached = peak = 0

    def allocate(self, nbytes):
        if self.used + nbytes > CAPACITY:
            raise RuntimeError(f"toy is full: {nbytes} wanted")
        self.used, self.cached = self.used + nbytes, max(0, self.cached - nbytes)
        self.peak = max(self.peak, self.used)

    def free(self, nbytes):
        self.used, self.cached = self.used - nbytes, self.cached + nbytes


driver = Driver()


class ToyLedger(Ledger):
    def breakdown(self):
        reserved, unknown = driver.used + driver.cached, driver.used - self.live
        return Device(self.name, CAPACITY, reserved, self.live, driver.cached, unattributed=unknown)

    def cache_findings(self, device, threshold, holder_at):
        if driver.cached >= threshold:
            yield cache_finding(
                "toy-cache", self.name, driver.cached, "It is cached.", "Leave it.", "Empty it"
            )

    def would_return(self, freed, allocated=0):
        return driver.cached


class Toy(Backend):
    def usage(self, precise=False):
        return {"toy:0": Usage(driver.used, driver.peak, driver.used + driver.cached)}

    def ledger(self, name, buffers):
        return ToyLedger(name, buffers)

    def release_cache(self):
        driver.cached = 0

    def parse_oom(self, error, text):
        match = re.fullmatch(r"toy is full: (\d+) wanted", text)
        return match and FailedAllocation("toy:0", int(match[1]), CAPACITY - driver.used, driver.used)
