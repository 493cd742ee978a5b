// Prints the bytes a second that OpenMP's threads keep reading, in the best of several ways.
#include <omp.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

enum { BYTES = 1 << 30, AHEAD = 4096, PASSES = 4 };

volatile long sink;

// `prefetches` is 0 for none, or the level of cache to fetch into.
static double seconds(const char *memory, long streams, int prefetches) {
    double started = omp_get_wtime();
#pragma omp parallel
    {
        // An odd number of lines, so that the streams fall on different sets of the cache.
        long length = ((BYTES / omp_get_num_threads() / streams / 64 - 1) | 1) * 64;
        const char *own = memory + omp_get_thread_num() * streams * length;
        long sum = 0;
        for (long at = 0; at < length; at += 64)
            for (long stream = 0; stream < streams; stream++) {
                if (prefetches == 1) __builtin_prefetch(own + stream * length + at + AHEAD / 2);
                if (prefetches == 2) __builtin_prefetch(own + stream * length + at + AHEAD, 0, 2);
                sum += own[stream * length + at];  // Memory sends the whole line.
            }
        sink = sum;
    }
    return omp_get_wtime() - started;
}

int main(void) {
    char *memory = mmap(0, BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
#ifdef MADV_HUGEPAGE
    madvise(memory, BYTES, MADV_HUGEPAGE);
#endif
    memset(memory, 1, BYTES);
    // The ways take turns, since on a shared machine the speed changes from moment to moment.
    double totals[4][3] = {0}, best = 0;
    for (int pass = 1; pass <= PASSES; pass++)
        for (int doublings = 0; doublings < 4; doublings++)
            for (int prefetches = 0; prefetches < 3; prefetches++) {
                double total = totals[doublings][prefetches] += seconds(memory, 1 << doublings, prefetches);
                if (pass == PASSES && 1 / total > best) best = 1 / total;
            }
    printf("%.0f\n", best * BYTES * PASSES);
}
