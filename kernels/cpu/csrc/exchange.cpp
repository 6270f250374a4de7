#include "exchange.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <numeric>
#include <system_error>

#include "kernel.h"

namespace phalanx {

Exchange::Exchange(int fd, int rank, int size) : rank_(rank), size_(size), arrivals_(nullptr) {
  if (size == 1) return;
  void* buffer = mmap(nullptr, buffer_bytes(size), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (buffer == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "cannot map the exchange buffer");
  arrivals_ = static_cast<Signal*>(buffer);
}

Exchange::~Exchange() {
  if (arrivals_) munmap(arrivals_, buffer_bytes(size_));
}

bool Exchange::enter() {
  if (aborted_.load()) throw Aborted{};
  entered_.fetch_add(1);
  return size_ > 1;
}

float* Exchange::slot(int rank) const {
  return reinterpret_cast<float*>(arrivals_ + 1) + (rounds_ % 2 * size_ + rank) * kSlotWords;
}

void Exchange::round(const void* words, int64_t count) {
  // abort() cannot change the shared word, so a wake-up from it could come just before the sleep and be lost.
  static constexpr timespec kAbortCheck{0, 2'000'000};
  const uint32_t everyone = ++rounds_ * size_;
  if (count > 0) std::memcpy(slot(rank_), words, count * 4);
  if (arrivals_->value.fetch_add(1) + 1 == everyone) arrivals_->wake();
  // The count wraps, so compare by difference.
  arrivals_->wait([&](uint32_t count) { return int32_t(count - everyone) >= 0 || aborted_.load(); }, &kAbortCheck);
  if (aborted_.load()) throw Aborted{};
}

// Every rank computes ((x0 + x1) + x2) + ...
void Exchange::all_reduce(float* x, int64_t count) {
  if (!enter()) return;
  for (; count > 0; x += kSlotWords, count -= kSlotWords) {
    const int64_t words = std::min(count, kSlotWords);
    round(x, words);
    for (int rank = 1; rank < size_; ++rank) {
      const float *sum = rank == 1 ? slot(0) : x, *term = slot(rank);
      for (int64_t i = 0; i < words; ++i) x[i] = sum[i] + term[i];
    }
  }
}

// x is [rows, widths[rank]]. Rank 0 alone writes out, [rows, sum of widths].
void Exchange::gather(const float* x, int64_t rows, const int32_t* widths, float* out) {
  if (!enter()) return;
  const int64_t out_width = std::accumulate(widths, widths + size_, int64_t{0});
  const int64_t longest = rows * *std::max_element(widths, widths + size_);
  for (int64_t start = 0; start < longest; start += kSlotWords) {
    const auto stop = [&](int rank) { return std::min(start + kSlotWords, rows * widths[rank]); };
    round(x + start, rank_ == 0 ? 0 : stop(rank_) - start);
    if (rank_ != 0) continue;
    float* columns = out;
    for (int rank = 0; rank < size_; columns += widths[rank++]) {
      const float* part = rank == 0 ? x + start : slot(rank);
      for (int64_t i = start, words; i < stop(rank); i += words) {
        const int64_t row = i / widths[rank], column = i % widths[rank];
        words = std::min(widths[rank] - column, stop(rank) - i);
        std::memcpy(columns + row * out_width + column, part + (i - start), words * 4);
      }
    }
  }
}

void Exchange::broadcast(int32_t* x, int64_t count) {
  if (!enter()) return;
  for (; count > 0; x += kSlotWords, count -= kSlotWords) {
    const int64_t words = std::min(count, kSlotWords);
    round(x, rank_ == 0 ? words : 0);
    if (rank_ != 0) std::memcpy(x, slot(0), words * 4);
  }
}

namespace {

void all_reduce(Pool&, Exchange* exchange, float* x, int64_t count) { exchange->all_reduce(x, count); }
void broadcast(Pool&, Exchange* exchange, int32_t* x, int64_t count) { exchange->broadcast(x, count); }
void gather(Pool&, Exchange* exchange, const float* x, int64_t rows, const int32_t* widths, float* out) {
  exchange->gather(x, rows, widths, out);
}

constexpr Kernel kCollectives[] = {
    Binding<all_reduce>::named("all_reduce"),
    Binding<broadcast>::named("broadcast"),
    Binding<gather>::named("gather"),
};

}  // namespace

const Kernel* find_collective(std::string_view name) { return find_in(kCollectives, name); }

}  // namespace phalanx
