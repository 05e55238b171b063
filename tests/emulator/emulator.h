// What the parts of the emulator share.

#pragma once

#include <stddef.h>
#include <stdint.h>

// Ends the emulator with a message, which the engine passes on as its error.
[[noreturn]] void fail(const char* fault);

using Kernel = void (*)(const void* table, int count);

// threads.cpp runs a grid's blocks one after another, and a block's threads in turns.
void run_grid(Kernel kernel, unsigned blocks, const void* table, int count);
bool is_on_own_stack(uintptr_t address);

// memory.cpp holds the device's memory, and checks each access to it.
char* allocate(size_t bytes);
void release(char* address);
size_t free_bytes();
void host_writes(const char* address, size_t bytes);
void host_reads(const char* address, size_t bytes);
void launch_begins();
void block_begins();
void barrier_passed();
