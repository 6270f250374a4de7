// Collectives between the processes of one host, through a shared buffer.
//
// The buffer is a count of arrivals and two sets of slots, one slot a rank. In a round each rank fills its slot,
// arrives, waits for all the others and reads. Rounds alternate between the sets: a rank can be only one round ahead
// of the slowest, so it never overwrites what another is reading. Speed is limited by the wait for the slowest rank.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>

#include "wait.h"

namespace phalanx {

struct Aborted {};

class Exchange {
 public:
  static constexpr int64_t kSlotWords = 1 << 16;  // of four bytes
  static int64_t buffer_bytes(int size) { return sizeof(Signal) + 2 * size * kSlotWords * 4; }

  Exchange(int fd, int rank, int size);
  Exchange(const Exchange&) = delete;
  ~Exchange();

  // These throw Aborted.
  void all_reduce(float* x, int64_t count);
  void gather(const float* own, int64_t own_stride, int64_t rows, const int32_t* widths, float* out);
  void barrier();
  void broadcast(int32_t* x, int64_t count);

  // The time spent on meeting the other ranks. Only for the thread that calls the collectives.
  double waited_s() const { return std::chrono::duration<double>(waited_).count(); }

  // These may be called from any thread.
  void abort() { aborted_.store(true); }
  uint64_t entered() const { return entered_.load(); }

 private:
  bool enter();  // false if there is nobody to exchange with
  float* begin_round();  // gives the slot to fill
  void meet();
  void round(const void* words, int64_t count);  // both
  float* slot(int rank) const;  // of the latest round

  const int rank_, size_;
  Signal* arrivals_;
  uint32_t rounds_ = 0;
  std::chrono::steady_clock::duration waited_{};
  std::atomic<uint64_t> entered_{0};
  std::atomic<bool> aborted_{false};
};

}  // namespace phalanx
