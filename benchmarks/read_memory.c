// Prints the bytes a second that OpenMP's threads can read, with the best of several ways to read them.
#include <omp.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

enum { BYTES = 1 << 30, AHEAD = 2048 };
typedef long line __attribute__((vector_size(64)));

volatile long sink;

static double speed(const char *memory, long streams, int prefetches) {
    double started = omp_get_wtime();
#pragma omp parallel
    {
        // An odd number of lines, so that the streams fall on different sets of the cache.
        long length = ((BYTES / omp_get_num_threads() / streams / 64 - 1) | 1) * 64;
        const char *own = memory + omp_get_thread_num() * streams * length;
        line sum = {0};
        for (long at = 0; at < length; at += 64)
            for (long stream = 0; stream < streams; stream++) {
                if (prefetches) __builtin_prefetch(own + stream * length + at + AHEAD);
                sum += *(const line *)(own + stream * length + at);
            }
        sink = sum[0];
    }
    return BYTES / (omp_get_wtime() - started);
}

int main(void) {
    char *memory = mmap(0, BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
#ifdef MADV_HUGEPAGE
    madvise(memory, BYTES, MADV_HUGEPAGE);
#endif
    memset(memory, 1, BYTES);
    double best = 0;
    for (long streams = 1; streams <= 8; streams *= 2)
        for (int prefetches = 0; prefetches < 2; prefetches++) {
            double own = speed(memory, streams, prefetches);
            best = own > best ? own : best;
        }
    printf("%.0f\n", best);
}
