// Which instruction sets there are.
#include "../kernel.h"

extern const phalanx::InstructionSet kAvx512Bf16, kAvx512, kAvx2, kNeon, kPortable;

std::vector<const phalanx::InstructionSet*> phalanx::supported_sets() {
  std::vector<const InstructionSet*> found;
#if defined(__x86_64__)
  const auto fastest_first = {&kAvx512Bf16, &kAvx512, &kAvx2, &kPortable};
#elif defined(__aarch64__)
  const auto fastest_first = {&kNeon, &kPortable};
#else
  const auto fastest_first = {&kPortable};
#endif
  for (const InstructionSet* set : fastest_first) {
    if (set->is_supported()) found.push_back(set);
  }
  return found;
}
