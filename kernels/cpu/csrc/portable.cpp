// The kernels for any processor, on 16-byte vectors: SSE2 or NEON.
#include "table.h"

const phalanx::Kernel* phalanx::find_portable(std::string_view dtype, std::string_view name) {
  return find(dtype, name);
}
