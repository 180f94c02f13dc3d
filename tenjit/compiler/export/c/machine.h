/* What the machine offers: CPU features and cores. All of it runs on the baseline CPU. */

#include <sched.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#if defined(__x86_64__)
#include <cpuid.h>

enum { EAX, EBX, ECX, EDX };
/* Bits of XCR0: the vector registers that the operating system saves. */
enum { XMM = 0, YMM = 0x06, ZMM = 0xE6 };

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

/* Reads the up to two numbers that start a file, and returns how many there were. */
static int read_numbers(const char *path, long long *first, long long *second) {
    FILE *file = fopen(path, "re");
    if (!file) return 0;
    int count = fscanf(file, "%lld %lld", first, second);
    fclose(file);
    return count;
}

/* The cores that affinity and the container's quota allow, as in tenjit/runtime/threads.py. */
static int64_t usable_cores(void) {
    cpu_set_t sets[8]; /* Room for as many cores as Linux can have. */
    int64_t cores = sched_getaffinity(0, sizeof sets, sets) ? 1 : CPU_COUNT_S(sizeof sets, sets);
    long long quota, period, unused;
    bool known = read_numbers("/sys/fs/cgroup/cpu.max", &quota, &period) == 2 ||
                 (read_numbers("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", &quota, &unused) == 1 &&
                  read_numbers("/sys/fs/cgroup/cpu/cpu.cfs_period_us", &period, &unused) == 1);
    /* Without a limit, the quota is "max" or -1. */
    int64_t allowed = known && quota > 0 && period > 0 ? (quota + period - 1) / period : cores;
    return allowed < cores ? allowed : cores;
}
