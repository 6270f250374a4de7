// Waiting on a word of memory: awake for as long as patience.h allows, and then asleep.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <climits>
#include <cstdint>
#include <ctime>

#include "patience.h"

namespace phalanx {

constexpr int kCacheLine = 64;

// Zeroed memory is a valid Signal, and one in a shared mapping works between processes.
struct alignas(kCacheLine) Signal {
  std::atomic<uint32_t> value{0};
  std::atomic<uint32_t> sleepers{0};

  // Call after changing the value.
  void wake() {
    if (sleepers.load() != 0) syscall(SYS_futex, &value, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }

  // Returns once ready(value). A condition that can change without a wake() needs a `recheck` period.
  template <class Ready>
  void wait(Ready ready, const timespec* recheck = nullptr) {
    const auto is_over = [&] { return ready(value.load()); };
    if (is_over() || patience.outlasts(is_over)) return;
    sleepers.fetch_add(1);
    for (uint32_t seen; !ready(seen = value.load());) syscall(SYS_futex, &value, FUTEX_WAIT, seen, recheck, nullptr, 0);
    sleepers.fetch_sub(1);
  }
};

}  // namespace phalanx
