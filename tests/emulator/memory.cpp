// The device's memory. With -fsanitize=thread the compiler reports each access of the kernels to the functions at the
// end of this file, which take the place of that sanitiser's library.
//
// An epoch is the stretch of one block between two barriers. Two accesses to a word race if one of them writes, and
// they are by different threads of one epoch or by different blocks of one launch.

#include <stdlib.h>
#include <sys/mman.h>

#include <algorithm>
#include <unordered_map>
#include <vector>

#include "cuda.h"
#include "emulator.h"

// The linker marks the program's constants, and its zeroed variables, among which is the kernels' shared memory.
extern char __executable_start, __bss_start, _end;

namespace {

constexpr size_t ARENA_BYTES = size_t(8) << 30, ALIGNMENT = 256, WORD = 4;
constexpr uint16_t SEVERAL_THREADS = 0xffff;

struct Word {
    uint32_t written, read;
    uint16_t writer, reader;
    bool is_allocated;
};

template <class T>
T* reserve(size_t count) {
    void* start =
        mmap(nullptr, count * sizeof(T), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) fail("no address space");
    return static_cast<T*>(start);
}

char* const arena = reserve<char>(ARENA_BYTES);
Word* const global_words = reserve<Word>(ARENA_BYTES / WORD);
Word* const shared_words = reserve<Word>((&_end - &__bss_start) / WORD + 1);

// A test can make the device small.
const char* const stated_bytes = getenv("KENGINE_EMULATOR_BYTES");
const size_t capacity = stated_bytes ? strtoull(stated_bytes, nullptr, 10) : ARENA_BYTES;

size_t arena_used = ALIGNMENT, allocated_bytes = 0;
std::unordered_map<char*, size_t> sizes;
std::unordered_map<size_t, std::vector<char*>> idle;
uint32_t epoch = 1, launch_start, block_start;

// Each allocation is followed by a gap, which catches an access past its end.
size_t with_gap(size_t bytes) { return (bytes / ALIGNMENT + 2) * ALIGNMENT; }

void set_words(const char* address, size_t bytes, Word word) {
    std::fill_n(global_words + (address - arena) / WORD, (bytes + WORD - 1) / WORD, word);
}

void check_word(Word& word, bool is_shared, bool writes) {
    if (!is_shared && !word.is_allocated) fail("an access out of bounds");
    auto in_other_block = [&](uint32_t then) { return !is_shared && then >= launch_start && then < block_start; };
    auto races = [&](uint32_t then, uint16_t thread) {
        return in_other_block(then) || (then == epoch && thread != threadIdx.x);
    };
    if (races(word.written, word.writer) || (writes && races(word.read, word.reader)))
        fail("a race, as from a missing barrier");
    if (writes) {
        word.written = epoch, word.writer = threadIdx.x;
    } else if (word.written < (is_shared ? block_start : 1)) {
        fail("a read of memory that was never written");
    } else if (!in_other_block(word.read)) {
        word.reader = word.read == epoch && word.reader != threadIdx.x ? SEVERAL_THREADS : threadIdx.x;
        word.read = epoch;
    }
}

void check(const void* pointer, size_t bytes, size_t alignment, bool writes) {
    uintptr_t address = uintptr_t(pointer), shared = uintptr_t(&__bss_start);
    bool is_shared = address >= shared && address < uintptr_t(&_end);
    if (!is_shared && address - uintptr_t(arena) >= ARENA_BYTES) {
        bool is_constant = !writes && address >= uintptr_t(&__executable_start) && address < shared;
        if (!is_constant && !is_on_own_stack(address)) fail("an access out of bounds");
        return;
    }
    if (address % alignment != 0) fail("a misaligned access");
    size_t offset = address - (is_shared ? shared / WORD * WORD : uintptr_t(arena));
    Word* words = is_shared ? shared_words : global_words;
    for (size_t index = offset / WORD; index * WORD < offset + bytes; index++)
        check_word(words[index], is_shared, writes);
}

}  // namespace

char* allocate(size_t bytes) {
    if (bytes > free_bytes()) return nullptr;
    std::vector<char*>& fitting = idle[with_gap(bytes)];
    if (fitting.empty()) {
        if (arena_used + with_gap(bytes) > ARENA_BYTES) return nullptr;
        fitting.push_back(arena + arena_used);
        arena_used += with_gap(bytes);
    }
    char* address = fitting.back();
    fitting.pop_back();
    allocated_bytes += sizes[address] = bytes;
    set_words(address, bytes, {.is_allocated = true});
    return address;
}

void release(char* address) {
    auto entry = sizes.extract(address);
    if (!entry) fail("a release of memory that is not allocated");
    set_words(address, entry.mapped(), {});
    allocated_bytes -= entry.mapped();
    idle[with_gap(entry.mapped())].push_back(address);
}

size_t free_bytes() { return capacity - allocated_bytes; }

void host_reads(const char* address, size_t bytes) {
    const Word* first = global_words + (address - arena) / WORD;
    if (!std::all_of(first, first + (bytes + WORD - 1) / WORD, [](const Word& word) { return word.is_allocated; }))
        fail("a copy out of bounds");
}

void host_writes(const char* address, size_t bytes) {
    host_reads(address, bytes);
    set_words(address, bytes, {.written = epoch, .is_allocated = true});
}

void launch_begins() { launch_start = ++epoch; }
void block_begins() { block_start = ++epoch; }
void barrier_passed() { epoch++; }

#define REPORTS(BYTES)                                                              \
    void __tsan_read##BYTES(void* address) { check(address, BYTES, BYTES, false); } \
    void __tsan_write##BYTES(void* address) { check(address, BYTES, BYTES, true); }

extern "C" {
void __tsan_init() {}
REPORTS(1) REPORTS(2) REPORTS(4) REPORTS(8) REPORTS(16) void __tsan_read_range(void* address, size_t bytes) {
    check(address, bytes, 1, false);
}
void __tsan_write_range(void* address, size_t bytes) { check(address, bytes, 1, true); }
}
