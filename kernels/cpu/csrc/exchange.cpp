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

float* Exchange::begin_round() {
  ++rounds_;
  return slot(rank_);
}

void Exchange::meet() {
  // abort() cannot change the shared word, so a wake-up from it could come just before the sleep and be lost.
  static constexpr timespec kAbortCheck{0, 2'000'000};
  const uint32_t everyone = rounds_ * size_;
  // Waking the others counts as waiting, because one of them may take this rank's core.
  const auto start = std::chrono::steady_clock::now();
  if (arrivals_->value.fetch_add(1) + 1 == everyone) arrivals_->wake();
  // The count wraps, so compare by difference.
  arrivals_->wait([&](uint32_t count) { return int32_t(count - everyone) >= 0 || aborted_.load(); }, &kAbortCheck);
  waited_ += std::chrono::steady_clock::now() - start;
  if (aborted_.load()) throw Aborted{};
}

void Exchange::round(const void* words, int64_t count) {
  std::memcpy(begin_round(), words, count * 4);
  meet();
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

// Gives the others `own` [rows, widths[rank]], and fills their columns of out [rows, sum of widths]. A rank that has
// nothing to give, or wants nothing, passes null.
void Exchange::gather(const float* own, int64_t own_stride, int64_t rows, const int32_t* widths, float* out) {
  if (!enter()) return;
  const int64_t out_width = std::accumulate(widths, widths + size_, int64_t{0});
  const int64_t longest = rows * *std::max_element(widths, widths + size_);
  for (int64_t start = 0; start < longest; start += kSlotWords) {
    // Calls copy(row, column, offset in the slot, words) for the runs of a rank's values that this round carries.
    const auto each_run = [&](int rank, auto copy) {
      const int64_t width = widths[rank], stop = std::min(start + kSlotWords, rows * width);
      for (int64_t i = start, words; i < stop; i += words) {
        words = std::min(width - i % width, stop - i);
        copy(i / width, i % width, i - start, words);
      }
    };
    float* const ours = begin_round();
    if (own) {
      each_run(rank_, [&](int64_t row, int64_t column, int64_t offset, int64_t words) {
        std::memcpy(ours + offset, own + row * own_stride + column, words * 4);
      });
    }
    meet();
    float* columns = out;
    for (int rank = 0; out && rank < size_; columns += widths[rank++]) {
      if (rank == rank_) continue;
      each_run(rank, [&](int64_t row, int64_t column, int64_t offset, int64_t words) {
        std::memcpy(columns + row * out_width + column, slot(rank) + offset, words * 4);
      });
    }
  }
}

void Exchange::barrier() {
  if (enter()) begin_round(), meet();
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
void barrier(Pool&, Exchange* exchange) { exchange->barrier(); }
void broadcast(Pool&, Exchange* exchange, int32_t* x, int64_t count) { exchange->broadcast(x, count); }
void gather(Pool&, Exchange* exchange, const float* own, int64_t own_stride, int64_t rows, const int32_t* widths,
            float* out) {
  exchange->gather(own, own_stride, rows, widths, out);
}

// Copies x [rows, width] to rows of `out` that are `stride` apart.
void place(Pool&, const float* x, int64_t rows, int64_t width, float* out, int64_t stride) {
  for (int64_t row = 0; row < rows; ++row) std::memcpy(out + row * stride, x + row * width, width * 4);
}

constexpr Kernel kCollectives[] = {
    Binding<all_reduce>::named("all_reduce"),
    Binding<barrier>::named("barrier"),
    Binding<broadcast>::named("broadcast"),
    Binding<gather>::named("gather"),
    Binding<place>::named("place"),
};

}  // namespace

const Kernel* find_collective(std::string_view name) { return find_in(kCollectives, name); }

}  // namespace phalanx
