// Prints the memory's read bandwidth in GB/s and the peak of f32 FMA in GFLOP/s, on the given number of threads.

#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif
typedef float floats __attribute__((vector_size(VECTOR_BYTES)));
typedef uint64_t words __attribute__((vector_size(VECTOR_BYTES)));

// Enough independent sums to hide the latency of FMA, and streams to keep the memory busy.
#if defined(__aarch64__)
#define SUMS 24
#else
#define SUMS 12
#endif
enum { STREAMS = 4, MAX_THREADS = 1024, REPEATS = 5 };
static const size_t BYTES = (size_t)2 << 30, STEPS = 50000000;

static size_t threads;
static words *memory;
static volatile float factor = 0.999f, sink;

static void *read_memory(void *index) {
    size_t length = BYTES / VECTOR_BYTES / threads / STREAMS;
    const words *own = memory + (size_t)index * length * STREAMS;
    words sum = {0};
    for (size_t at = 0; at < length; at++)
        for (size_t stream = 0; stream < STREAMS; stream++) sum ^= own[stream * length + at];
    for (size_t lane = 0; lane < VECTOR_BYTES / sizeof(uint64_t); lane++) sink += sum[lane];
    return NULL;
}

static void *multiply_add(void *index) {
    floats sums[SUMS], by = (floats){0} + factor;
    for (size_t sum = 0; sum < SUMS; sum++) sums[sum] = by * (float)(sum + (size_t)index);
    for (size_t step = 0; step < STEPS; step++)
        for (size_t sum = 0; sum < SUMS; sum++) sums[sum] = sums[sum] * by + by;
    for (size_t sum = 1; sum < SUMS; sum++) sums[0] += sums[sum];
    for (size_t lane = 0; lane < VECTOR_BYTES / sizeof(float); lane++) sink += sums[0][lane];
    return NULL;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static double least_seconds(void *(*work)(void *)) {
    double least = 1e9;
    for (int repeat = 0; repeat < REPEATS; repeat++) {
        pthread_t running[MAX_THREADS];
        double start = now();
        for (size_t index = 0; index < threads; index++)
            if (pthread_create(&running[index], NULL, work, (void *)index)) exit(2);
        for (size_t index = 0; index < threads; index++) pthread_join(running[index], NULL);
        double seconds = now() - start;
        if (seconds < least) least = seconds;
    }
    return least;
}

int main(int count, char **arguments) {
    threads = count == 2 ? strtoul(arguments[1], NULL, 10) : 0;
    if (threads < 1 || threads > MAX_THREADS || !(memory = aligned_alloc(4096, BYTES))) return 2;
    memset(memory, 1, BYTES);
    double operations = 2.0 * threads * STEPS * SUMS * VECTOR_BYTES / sizeof(float);
    printf("%f %f\n", BYTES / least_seconds(read_memory) / 1e9, operations / least_seconds(multiply_add) / 1e9);
}
