// A block's threads as coroutines. Each runs until it ends or must wait at a barrier or for a shuffle.

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <vector>

#include "cuda.h"
#include "emulator.h"

// These begin with a value, which keeps them out of the zeroed memory that stands for shared memory.
Index threadIdx{1}, blockIdx{1};

namespace {

constexpr unsigned THREADS = 256, TEAM = 16;
constexpr size_t STACK_BYTES = 64 * 1024 + 320;

// A thread's state is one of these, or the line of the barrier that it waits at.
constexpr int ENDED = -1, SHUFFLING = -2;

struct Thread {
    jmp_buf place;
    int state, distance;
    float offered, received;
};

std::vector<Thread> threads(THREADS);
std::vector<char> stacks(THREADS* STACK_BYTES);
jmp_buf scheduler;
Kernel kernel;
const void* table;
int count;

void pause_as(int state) {
    Thread& thread = threads[threadIdx.x];
    thread.state = state;
    if (!_setjmp(thread.place)) _longjmp(scheduler, 1);
}

void serve() {
    for (;;) {
        pause_as(ENDED);
        kernel(table, count);
    }
}

// Only a thread's start takes `setcontext`, which costs a system call.
void start(unsigned index) {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {&stacks[index * STACK_BYTES], 0, STACK_BYTES};
    makecontext(&context, serve, 0);
    threadIdx.x = index;
    if (!_setjmp(scheduler)) setcontext(&context);
}

void resume(unsigned index) {
    threadIdx.x = index;
    if (!_setjmp(scheduler)) _longjmp(threads[index].place, 1);
}

// Runs a team through its shuffles, up to the block's next barrier.
void run_team(unsigned first) {
    for (;;) {
        for (unsigned index = first; index < first + TEAM; index++) resume(index);
        auto shuffles = [](const Thread& thread) { return thread.state == SHUFFLING; };
        long waiting = std::count_if(&threads[first], &threads[first] + TEAM, shuffles);
        if (waiting == 0) return;
        if (waiting < TEAM) fail("a shuffle that only some threads of its mask reach");
        for (unsigned index = first; index < first + TEAM; index++)
            threads[index].received = threads[index ^ threads[index].distance].offered;
    }
}

}  // namespace

void wait_at_barrier(int line) { pause_as(line); }

float __shfl_xor_sync(unsigned mask, float value, int distance) {
    if (mask != 0xffffu << (threadIdx.x & TEAM) || unsigned(distance) >= TEAM)
        fail("a shuffle beyond the thread's half of a warp");
    Thread& thread = threads[threadIdx.x];
    thread.offered = value, thread.distance = distance;
    pause_as(SHUFFLING);
    return thread.received;
}

bool is_on_own_stack(uintptr_t address) {
    return address - uintptr_t(&stacks[threadIdx.x * STACK_BYTES]) < STACK_BYTES;
}

void run_grid(Kernel own_kernel, unsigned blocks, const void* own_table, int own_count) {
    for (unsigned index = 0; !kernel && index < THREADS; index++) start(index);
    kernel = own_kernel, table = own_table, count = own_count;
    if (blocks == 0) fail("an empty grid");
    launch_begins();
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
        block_begins();
        do {
            for (unsigned first = 0; first < THREADS; first += TEAM) run_team(first);
            auto strays = [](const Thread& thread) { return thread.state != threads[0].state; };
            if (std::any_of(threads.begin(), threads.end(), strays)) fail("a barrier that only some threads reach");
            barrier_passed();
        } while (threads[0].state != ENDED);
    }
}
