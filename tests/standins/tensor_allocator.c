/* Preloaded, this gives PyTorch's tensors an allocator of their own, as mimalloc is on Linux for Arm.
 * Like mimalloc it asks for addresses above 2 TiB. It is the worst case, and never gives anything back. */
#include <stddef.h>
#include <stdint.h>
#include <sys/mman.h>

#define PAGE 4096

static uintptr_t next = (uintptr_t)31 << 40;

void *alloc_cpu(size_t nbytes) __asm__("_ZN3c109alloc_cpuEm");
void free_cpu(void *data) __asm__("_ZN3c108free_cpuEPv");

void *alloc_cpu(size_t nbytes) {
    if (!nbytes) return NULL;
    uintptr_t address = __atomic_sub_fetch(&next, (nbytes + PAGE - 1) / PAGE * PAGE, __ATOMIC_RELAXED);
    return mmap((void *)address, nbytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

void free_cpu(void *data) {}
