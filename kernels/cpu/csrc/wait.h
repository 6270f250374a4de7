// Waiting on a word of memory: spin for about as long as a sleep and a wake-up would cost, then sleep.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>
#include <cstdint>
#include <ctime>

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
    if (ready(value.load())) return;
    const auto spin_end = std::chrono::steady_clock::now() + kSpin;
    do {
      for (int i = 0; i < 16; ++i) {
        relax();
        if (ready(value.load())) return;
      }
    } while (std::chrono::steady_clock::now() < spin_end);

    sleepers.fetch_add(1);
    for (uint32_t seen; !ready(seen = value.load());) syscall(SYS_futex, &value, FUTEX_WAIT, seen, recheck, nullptr, 0);
    sleepers.fetch_sub(1);
  }

 private:
  static constexpr std::chrono::microseconds kSpin{50};

  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
};

}  // namespace phalanx
