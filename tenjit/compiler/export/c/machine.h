/* What the machine offers: CPU features and cores. All of it runs on the baseline CPU. */

#include <limits.h>
#include <sched.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { EAX, EBX, ECX, EDX };
/* Bits of XCR0: the vector registers that the operating system saves. */
enum { XMM = 0, YMM = 0x06, ZMM = 0xE6, TMM = 0x60000 };
enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 }; /* For arch_prctl. */

struct feature {
    const char *name;
    unsigned leaf, subleaf, word, bit, state;
};

static bool cpuid_bit(unsigned leaf, unsigned subleaf, unsigned word, unsigned bit) {
    unsigned words[4];
    return __get_cpuid_count(leaf, subleaf, &words[EAX], &words[EBX], &words[ECX], &words[EDX]) &&
           words[word] >> bit & 1;
}

static bool is_present(const struct feature *feature) {
    unsigned saved = 0;
    if (cpuid_bit(1, 0, ECX, 27)) /* OSXSAVE, without which xgetbv is itself illegal. */
        __asm__ volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
    /* Linux lets a process use AMX only on request. */
    if (feature->state == TMM && syscall(SYS_arch_prctl, (long)REQUEST_PERMISSION, (long)TILE_DATA))
        return false;
    return (saved & feature->state) == feature->state &&
           cpuid_bit(feature->leaf, feature->subleaf, feature->word, feature->bit);
}

#elif defined(__aarch64__)
#include <sys/auxv.h>

struct feature {
    const char *name;
    unsigned long entry, bit;
};

static bool is_present(const struct feature *feature) {
    return getauxval(feature->entry) >> feature->bit & 1;
}
#endif

#ifndef CGROUPS
#define CGROUPS "/sys/fs/cgroup"
#define MEMBERSHIP "/proc/self/cgroup"
#endif

/* Reads the up to two numbers that start a file of a control group, and returns how many. */
static int read_numbers(const char *folder, const char *group, const char *name, long long *first,
                        long long *second) {
    char path[2 * PATH_MAX];
    snprintf(path, sizeof path, CGROUPS "%s%s/%s", folder, group, name);
    FILE *file = fopen(path, "re");
    if (!file) return 0;
    int count = fscanf(file, "%lld %lld", first, second);
    fclose(file);
    return count;
}

/* Limits `cores` to the quotas of `group` and its ancestors. This overwrites `group`. */
static int64_t within_quota(char *group, int64_t cores) {
    for (char *end = group + strlen(group); end; end = strrchr(group, '/')) {
        *end = '\0';
        long long quota, period, unused;
        bool known = read_numbers("", group, "cpu.max", &quota, &period) == 2 ||
                     (read_numbers("/cpu", group, "cpu.cfs_quota_us", &quota, &unused) == 1 &&
                      read_numbers("/cpu", group, "cpu.cfs_period_us", &period, &unused) == 1);
        /* Without a limit, the quota is "max" or -1. */
        if (known && quota > 0 && period > 0 && (quota + period - 1) / period < cores)
            cores = (quota + period - 1) / period;
    }
    return cores;
}

/* The cores that affinity and the container's quota allow, as in tenjit/runtime/threads.py. */
static int64_t usable_cores(void) {
    cpu_set_t sets[8]; /* Enough for as many cores as Linux can have. */
    int64_t cores = sched_getaffinity(0, sizeof sets, sets) ? 1 : CPU_COUNT_S(sizeof sets, sets);
    char line[PATH_MAX] = "";
    cores = within_quota(line, cores);
    FILE *file = fopen(MEMBERSHIP, "re");
    if (!file) return cores;
    while (fgets(line, sizeof line, file)) { /* NUMBER:CONTROLLERS:GROUP */
        char *rest = line;
        strsep(&rest, ":");
        char *controllers = strsep(&rest, ":"), *group = strsep(&rest, "\n");
        while (group && controllers) {
            const char *name = strsep(&controllers, ",");
            if (!*name || !strcmp(name, "cpu")) cores = within_quota(group, cores);
        }
    }
    fclose(file);
    return cores;
}
