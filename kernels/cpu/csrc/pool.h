// The threads that share an op's chunks.
//
// Each thread has a counter over its own run of chunks, so it reads memory in order and can prefetch. When its run is
// empty it takes from the back of the others'. An op ends when its chunks are done: a thread that is asleep or has
// lost its core holds nobody up, unless it is in the middle of a chunk.
#pragma once

#include <thread>
#include <vector>

#include "wait.h"

namespace phalanx {

class Pool {
 public:
  // The caller of for_each counts as one of the threads.
  explicit Pool(int threads);
  ~Pool();

  int64_t threads() const { return runs_.size(); }

  // Calls body(chunk) for each chunk in [0, chunks). One caller at a time; body must not throw.
  template <class Body>
  void for_each(int64_t chunks, const Body& body) {
    run(chunks, &body, [](const void* erased, int64_t chunk) { (*static_cast<const Body*>(erased))(chunk); });
  }

 private:
  using Invoke = void (*)(const void* body, int64_t chunk);

  struct alignas(kCacheLine) Run {
    std::atomic<uint64_t> bounds{0};  // end << 32 | next
    int64_t take(bool from_front);    // -1 when empty
  };

  void run(int64_t chunks, const void* body, Invoke invoke);
  void drain(size_t thread);
  void work(size_t thread);
  void stop();

  std::vector<Run> runs_;
  std::vector<std::thread> workers_;
  std::atomic<bool> stopping_{false};
  // Read only while holding a chunk, which keeps the op from ending.
  const void* body_ = nullptr;
  Invoke invoke_ = nullptr;
  Signal started_;     // counts ops
  Signal unfinished_;  // counts the present op's chunks
};

}  // namespace phalanx
