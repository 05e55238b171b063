// A GPU for tests: a process that runs the engine's CUDA source on the CPU. engine/src/gpu/emulator.rs sends it the
// commands that it would give a real driver.

#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

#include <initializer_list>

#include "cuda.h"
#include "emulator.h"

namespace {

enum class Command : uint64_t { Allocate, Release, Write, Read, Launch, FreeBytes };

struct Request {
    Command command;
    char* address;
    uint64_t count, blocks;
    char kernel[32];
} request;

void reply(const void* bytes, size_t count) {
    if (fwrite(bytes, 1, count, stdout) != count || fflush(stdout) != 0) fail("a reply that cannot be sent");
}

void reply(uint64_t number) { reply(&number, sizeof number); }

}  // namespace

void fail(const char* fault) {
    if (request.command == Command::Launch) {
        fprintf(stderr, "%s, in block %u and thread %u of %s\n", fault, blockIdx.x, threadIdx.x, request.kernel);
    } else {
        fprintf(stderr, "%s\n", fault);
    }
    _exit(1);
}

int main() {
    // An index past the end of an array traps.
    for (int trap : {SIGILL, SIGTRAP, SIGSEGV}) signal(trap, [](int) { fail("an access out of bounds"); });
    while (fread(&request, sizeof request, 1, stdin) == 1) {
        auto [command, address, count, blocks, name] = request;
        switch (command) {
            case Command::Allocate:
                reply(uint64_t(allocate(count)));
                break;
            case Command::Release:
                release(address);
                break;
            case Command::FreeBytes:
                reply(free_bytes());
                break;
            case Command::Write:
                host_writes(address, count);
                if (fread(address, 1, count, stdin) != count) fail("a write that ends early");
                break;
            case Command::Read:
                host_reads(address, count);
                reply(address, count);
                break;
            case Command::Launch:
                Kernel kernel = Kernel(dlsym(RTLD_DEFAULT, name));
                if (!kernel) fail("an unknown kernel");
                run_grid(kernel, blocks, address, count);
        }
    }
}
