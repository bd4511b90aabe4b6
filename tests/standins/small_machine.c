/* Preloaded into Wine, this makes it see a machine of RAM_MIB and SWAP_MIB, on which only this process runs.
 * Wine gives their sum as the commit limit, so a test can reach that without filling the real machine. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sysinfo.h>

static long kib(const char *variable) { return atol(getenv(variable)) * 1024; }

static long not_negative(long number) { return number > 0 ? number : 0; }

static long used_kib(void) {
    char line[256];
    long used = 0;
    FILE *status = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, status)) sscanf(line, "RssAnon: %ld", &used);
    fclose(status);
    return used;
}

FILE *fopen(const char *path, const char *mode) {
    FILE *(*real)(const char *, const char *) = dlsym(RTLD_NEXT, "fopen");
    if (strcmp(path, "/proc/meminfo")) return real(path, mode);
    long ram = kib("RAM_MIB"), swap = kib("SWAP_MIB"), used = used_kib();
    FILE *text = fmemopen(NULL, 256, "w+");
    fprintf(text, "MemTotal: %ld kB\nMemFree: %ld kB\nSwapTotal: %ld kB\nSwapFree: %ld kB\n", ram,
            not_negative(ram - used), swap, not_negative(swap - not_negative(used - ram)));
    rewind(text);
    return text;
}

FILE *fopen64(const char *path, const char *mode) { return fopen(path, mode); }

int sysinfo(struct sysinfo *info) {
    int (*real)(struct sysinfo *) = dlsym(RTLD_NEXT, "sysinfo");
    int result = real(info);
    info->totalram = kib("RAM_MIB") * 1024 / info->mem_unit;
    return result;
}
