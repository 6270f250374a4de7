// How long a thread waits awake.
//
// Waking a core can take longer than a layer of a small model does, so one rank's sleep brings on the next one's. A
// thread therefore keeps its core through short waits, and offers it to whatever else can run. But a busy neighbour
// keeps an offered core for a whole time slice, and a peer in another cgroup never gets it. Both show as waits that are
// mostly long, and then the thread takes to sleeping for a while.
#pragma once

#include <sched.h>

#include <algorithm>
#include <chrono>

namespace phalanx {

class Patience {
 public:
  // Whether is_over() came true in time. If not, the caller should sleep.
  template <class IsOver>
  bool outlasts(IsOver is_over) {
    const Clock::time_point start = Clock::now();
    const bool resting = start < rest_end_;
    Clock::time_point now;
    do {
      for (int i = 0; i < 16; ++i) {
        relax();
        if (is_over()) return true;
      }
    } while ((now = Clock::now()) - start < (resting ? kSpinToSleep : kSpinToYield));
    if (resting) return false;

    bool over = false;
    for (; !over && now - start < kLongest; now = Clock::now()) {
      sched_yield();
      over = is_over();
    }
    credit_ = now - start < kLong ? std::min(credit_ + 1, kMostCredit) : credit_ - kLongCost;
    if (credit_ <= 0) credit_ = kLongCost + 1, rest_end_ = now + kRest;
    return over;
  }

 private:
  using Clock = std::chrono::steady_clock;

  static constexpr std::chrono::microseconds kSpinToYield{10}, kSpinToSleep{50};
  static constexpr std::chrono::microseconds kLong{1000}, kLongest{3000}, kRest{200'000};
  // A short wait earns one, so up to a quarter may be long.
  static constexpr int kLongCost = 3, kMostCredit = 32;

  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  int credit_ = kMostCredit;
  Clock::time_point rest_end_;
};

inline thread_local Patience patience;

}  // namespace phalanx
