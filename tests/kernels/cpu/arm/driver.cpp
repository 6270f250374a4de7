// Runs kernels for a process of another architecture. Each request is a line, "set dtype kernel threads pointers bytes",
// the offsets of `pointers` words that hold offsets in place of addresses, and then that many bytes, which start with
// the kernel's arguments. The answer is those bytes after the call.
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "kernel.h"

int main() {
  using namespace phalanx;
  char name[32], dtype[32], kernel[32];
  int threads;
  size_t pointers, size;
  while (scanf("%31s %31s %31s %d %zu %zu%*c", name, dtype, kernel, &threads, &pointers, &size) == 6) {
    std::vector<int64_t> offsets(pointers);
    char* memory = static_cast<char*>(std::aligned_alloc(kCacheLine, size));
    if (fread(offsets.data(), 8, pointers, stdin) != pointers || fread(memory, 1, size, stdin) != size) return 1;
    for (int64_t offset : offsets) *reinterpret_cast<int64_t*>(memory + offset) += reinterpret_cast<int64_t>(memory);
    const Kernel* found = nullptr;
    for (const InstructionSet* set : supported_sets()) {
      if (std::strcmp(set->name, name) == 0) found = set->find(dtype, kernel);
    }
    if (!found) return 2;
    Pool pool(threads);
    found->call(pool, reinterpret_cast<const Word*>(memory));
    fwrite(memory, 1, size, stdout);
    fflush(stdout);
    std::free(memory);
  }
}
