#include "pool.h"

#include <pthread.h>

namespace phalanx {

Pool::Pool(int threads) : runs_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) {
      workers_.emplace_back(&Pool::work, this, thread);
      pthread_setname_np(workers_.back().native_handle(), "phalanx-cpu");
    }
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  stopping_.store(true);
  started_.value.fetch_add(1);
  started_.wake();
  for (std::thread& worker : workers_) worker.join();
}

int64_t Pool::Run::take(bool from_front) {
  for (uint64_t seen = bounds.load();;) {
    const uint32_t next = seen, end = seen >> 32;
    if (next == end) return -1;
    if (bounds.compare_exchange_weak(seen, from_front ? seen + 1 : seen - (1ull << 32))) {
      return from_front ? next : end - 1;
    }
  }
}

void Pool::run(int64_t chunks, const void* body, Invoke invoke) {
  if (chunks <= 1 || workers_.empty()) {
    for (int64_t chunk = 0; chunk < chunks; ++chunk) invoke(body, chunk);
    return;
  }
  body_ = body;
  invoke_ = invoke;
  unfinished_.value.store(chunks, std::memory_order_relaxed);
  const uint64_t threads = runs_.size();
  // Rounding up gives the spare chunk to the caller, which starts first.
  const auto start = [&](uint64_t thread) { return (thread * chunks + threads - 1) / threads; };
  for (uint64_t thread = 0; thread < threads; ++thread) {
    runs_[thread].bounds.store(start(thread + 1) << 32 | start(thread), std::memory_order_release);
  }
  started_.value.fetch_add(1);
  started_.wake();
  drain(0);
  unfinished_.wait([](uint32_t left) { return left == 0; });
}

void Pool::drain(size_t thread) {
  uint32_t done = 0;
  for (size_t i = 0; i < runs_.size(); ++i) {
    Run& run = runs_[(thread + i) % runs_.size()];
    for (int64_t chunk; (chunk = run.take(i == 0)) >= 0; ++done) invoke_(body_, chunk);
  }
  if (done != 0 && unfinished_.value.fetch_sub(done) == done) unfinished_.wake();
}

void Pool::work(size_t thread) {
  for (uint32_t seen = 0;;) {
    started_.wait([seen](uint32_t op) { return op != seen; });
    seen = started_.value.load();
    if (stopping_.load()) return;
    drain(thread);
  }
}

}  // namespace phalanx
