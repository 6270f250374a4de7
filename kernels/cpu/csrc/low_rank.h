// out [tokens, rows] += scale * B @ (A @ x), with the A and B of each token's adapter. See kernels/low_rank.py.
//
// A slot holds the A of all parts as one packed matrix, and then each part's B as another. Both products sum in a fixed
// order, so no bit depends on the other tokens, the slot or the highest rank. The term is added after the bias.
//
// The fused kernels multiply by B inside the base product, which saves a prefill a pass over its outputs. A decode with
// many adapters is limited by memory bandwidth instead. So it multiplies by B *early*: straight after A, which reads
// each adapter in long runs.
#pragma once

#include "fused.h"

namespace phalanx {
namespace {

// As kernels/cpu/low_rank.py writes it. The rows of each part follow.
struct LowRankBank {
  const char* data;
  const int32_t* places;
  const float* scales;
  int64_t slots, slot_elements, table_stride, max_rank, columns, parts;

  int64_t rows(int64_t part) const { return reinterpret_cast<const int64_t*>(this + 1)[part]; }
  int64_t a_rows() const { return ceil_div(parts * max_rank, kPanelRows) * kPanelRows; }

  int64_t b_panels() const {
    int64_t panels = 0;
    for (int64_t part = 0; part < parts; ++part) panels += ceil_div(rows(part), kPanelRows);
    return panels;
  }

  int64_t a_panels(int64_t slot) const {
    int64_t used = 0;
    for (int64_t part = 0; part < parts; ++part) used += places[2 * (slot * table_stride + part) + 1];
    return ceil_div(used, kPanelRows);
  }

  // Whether each part begins a panel of the base weight.
  bool is_aligned() const {
    for (int64_t part = 0; part + 1 < parts; ++part) {
      if (rows(part) % kPanelRows) return false;
    }
    return true;
  }
};

template <class Element>
class LowRank {
 public:
  using Factor = Input<Element>;

  // `scratch` is [tokens, columns + the rows of A + 96] floats. `early` is null, or [tokens, 16 * (panels + 1)].
  LowRank(const LowRankBank& bank, const int32_t* slots, int64_t tokens, char* scratch, float* early)
      : bank_(bank),
        slots_(slots),
        tokens_(tokens),
        arranged_(Dense<Element>::over(scratch, nullptr, bank.columns)),
        shrunk_(Dense<Element>::over(scratch + tokens * arranged_.token_bytes, nullptr, bank.a_rows())),
        order_(reinterpret_cast<int32_t*>(scratch + tokens * (arranged_.token_bytes + shrunk_.token_bytes))),
        sorted_at_(order_ + tokens),
        early_(early),
        early_stride_((bank.b_panels() | 1) * kPanelRows) {}

  // Multiplies by A. x holds Factor if is_operand, and otherwise float. False if no token's adapter has this weight.
  __attribute__((noinline)) bool shrink(Pool& pool, const void* x, int64_t stride, bool is_operand) {
    const int64_t most_groups = tokens_ / kGroupRows + bank_.slots;
    Group* const groups = static_cast<Group*>(__builtin_alloca(most_groups * sizeof(Group)));
    const int64_t count = sort(groups);
    is_operand |= std::is_same_v<Factor, float>;
    // With too few groups for the threads, each panel is a chunk of its own.
    const bool is_shared = count < pool.threads();
    if (is_shared) early_ = nullptr;
    if (is_shared) pool.for_each(count, [&](int64_t i) { arrange(groups[i], x, stride, is_operand); });
    int64_t shares = 1;
    for (int64_t i = 0; is_shared && i < count; ++i) shares = std::max<int64_t>(shares, groups[i].panels);
    pool.for_each(count * shares, [&](int64_t chunk) {
      const Group& group = groups[chunk / shares];
      if (!is_shared) arrange(group, x, stride, is_operand);
      const bool in_place = is_operand && are_neighbours(group);
      const Factor* const from = in_place ? static_cast<const Factor*>(x) + order_[group.begin] * stride
                                          : arranged_.x + group.begin * arranged_.stride;
      const Dense<Element> a{from, in_place ? stride : arranged_.stride, a_of(group.slot), bank_.columns};
      const Streams after = a_streams(groups[std::min(chunk / shares + 1, count - 1)], 0);
      for (int64_t panel = chunk % shares; panel < group.panels; panel += shares) {
        Factor* const to = const_cast<Factor*>(shrunk_.x) + group.begin * shrunk_.stride + panel * kPanelRows;
        const int64_t next = panel + shares;
        const Lookahead ahead{a_streams(group, panel),
                              next < group.panels ? a_streams(group, next) : b_streams(group, 0, after)};
        with_count<kGroupRows>(group.height, [&](auto rows) { shrink_rows<rows()>(a, ahead, to); });
      }
      if (early_) expand_early(group, after);
    });
    return count;
  }

  // A panel of a part's B.
  struct Place {
    int64_t part, panel, rows, b_start, whole_panel;
  };

  // Counts panels through all the parts.
  Place find(int64_t panel) const {
    Place place{0, panel, bank_.rows(0), bank_.a_rows() * ceil_div(bank_.columns, 2) * 2, panel};
    for (int64_t panels; place.panel >= (panels = ceil_div(place.rows, kPanelRows));) {
      place = {place.part + 1, place.panel - panels, bank_.rows(place.part + 1),
               place.b_start + panels * kPanelRows * bank_.max_rank, panel};
    }
    return place;
  }

  // Adds one panel's terms to sums [height, kPanelRows], for the tokens from `token`.
  __attribute__((noinline)) void expand(const Place& place, int64_t token, int64_t height, float* sums,
                                        int64_t stride) const {
    if (early_) return add_early(place, token, height, sums, stride);
    for (const int64_t end = token + height; token < end;) {
      const int64_t at = sorted_at_[token], last = token + kRunRows - 1;
      const bool is_run =
          at >= 0 && last < end && slots_[last] == slots_[token] && sorted_at_[last] == at + kRunRows - 1;
      if (is_run) expand_rows<kRunRows>(place, slots_[token], at, sums, stride);
      else if (at >= 0) expand_rows<1>(place, slots_[token], at, sums, stride);
      token += is_run ? kRunRows : 1, sums += (is_run ? kRunRows : 1) * stride;
    }
  }

  // The same for all of out [tokens, rows], as a pass of its own.
  __attribute__((noinline)) void expand_all(Pool& pool, float* out, int64_t stride) const {
    constexpr int64_t kHeight = 16, kPanels = 8;
    const int64_t panels = bank_.b_panels(), runs = ceil_div(panels, kPanels);
    pool.for_each(ceil_div(tokens_, kHeight) * runs, [&](int64_t chunk) {
      const int64_t token = chunk / runs * kHeight, height = std::min(kHeight, tokens_ - token);
      for (int64_t panel = chunk % runs * kPanels, end = std::min(panel + kPanels, panels); panel < end; ++panel) {
        const Place place = find(panel);
        float* to = out + token * stride + place.panel * kPanelRows;
        for (int64_t part = 0; part < place.part; ++part) to += bank_.rows(part);
        if (const int64_t width = place.rows - place.panel * kPanelRows; width >= kPanelRows) {
          expand(place, token, height, to, stride);
        } else {
          float sums[kHeight * kPanelRows] = {};
          for (int64_t r = 0; r < height; ++r) std::copy_n(to + r * stride, width, sums + r * kPanelRows);
          expand(place, token, height, sums, kPanelRows);
          for (int64_t r = 0; r < height; ++r) std::copy_n(sums + r * kPanelRows, width, to + r * stride);
        }
      }
    });
  }

 private:
  static constexpr int kGroupRows = std::min(kTileRows * kTilePanels / kStreams, 8);
  static constexpr int kRunRows = std::min(kTileRows * kTilePanels, 4);

  // A core reads faster from several streams, so each matrix is read as kStreams runs, so many elements apart.
  struct Streams {
    const Element* start;
    int64_t apart;
  };

  // Prefetches one matrix, and then the start of the next.
  struct Lookahead {
    Streams own, next;

    PHALANX_INLINE void fetch(int64_t done) const {
      const int64_t wanted = done + 2 * kLeadBytes / sizeof(Element);
      const Element* const line = wanted < own.apart ? own.start + wanted : next.start + (wanted - own.apart);
      const int64_t apart = wanted < own.apart ? own.apart : next.apart;
      PHALANX_UNROLL for (int s = 0; s < kStreams; ++s) __builtin_prefetch(line + s * apart);
    }
  };

  // Tokens of one slot, which are order_[begin] and those after it.
  struct Group {
    int32_t slot, panels, begin, height;
  };

  const Element* a_of(int64_t slot) const {
    return reinterpret_cast<const Element*>(bank_.data) + slot * bank_.slot_elements;
  }

  // A counting sort by slot, without the tokens whose adapter leaves this weight alone. Returns the number of groups.
  int64_t sort(Group* groups) const {
    int32_t* const next = static_cast<int32_t*>(__builtin_alloca(bank_.slots * sizeof(int32_t)));
    std::fill_n(next, bank_.slots, 0);
    for (int64_t t = 0; t < tokens_; ++t) {
      if (slots_[t] >= 0) ++next[slots_[t]];
    }
    int64_t count = 0;
    for (int32_t slot = 0, sorted = 0; slot < bank_.slots; ++slot) {
      const int32_t own = next[slot], panels = own ? bank_.a_panels(slot) : 0;
      next[slot] = panels ? sorted : -1;
      if (!panels) continue;
      const Bands cut(own, kGroupRows, 0, sorted);
      for (int64_t i = 0; i < cut.tiles; ++i) {
        groups[count++] = {slot, panels, int32_t(cut.first_token(i)), int32_t(cut.height(i))};
      }
      sorted += own;
    }
    for (int32_t t = 0; t < tokens_; ++t) {
      sorted_at_[t] = slots_[t] >= 0 && next[slots_[t]] >= 0 ? next[slots_[t]]++ : -1;
      if (sorted_at_[t] >= 0) order_[sorted_at_[t]] = t;
    }
    return count;
  }

  // A prompt's tokens are, and so need no copy.
  bool are_neighbours(const Group& group) const {
    return order_[group.begin + group.height - 1] - order_[group.begin] == group.height - 1;
  }

  void arrange(const Group& group, const void* x, int64_t stride, bool is_operand) const {
    if (is_operand && are_neighbours(group)) return;
    for (int64_t i = group.begin; i < group.begin + group.height; ++i) {
      Factor* const to = const_cast<Factor*>(arranged_.x) + i * arranged_.stride;
      if (is_operand) std::copy_n(static_cast<const Factor*>(x) + order_[i] * stride, bank_.columns, to);
      else arranged_.arrange(i, static_cast<const float*>(x) + order_[i] * stride, nullptr);
    }
  }

  // Each stream has a run of the columns and sums of its own, which are added last.
  template <int Rows>
  __attribute__((noinline)) void shrink_rows(const Dense<Element>& a, const Lookahead ahead, Factor* to) const {
    const int64_t columns = a.columns, stride = a.stride, length = ahead.own.apart / kPanelRows, apart[1] = {};
    const Element* const steps = ahead.own.start;
    Tile<Rows, 1> tiles[kStreams];
    PHALANX_UNROLL for (int s = 0; s < kStreams; ++s) tiles[s].clear();
    for (int64_t k = 0; k < length; k += 2) {
      ahead.fetch(k * kPanelRows);
      PHALANX_UNROLL for (int s = 0; s < kStreams; ++s) {
        tiles[s].add(a.x + s * length + k, stride, steps + (s * length + k) * kPanelRows, apart);
      }
    }
    int64_t k = kStreams * length;
    for (; k + 1 < columns; k += 2) tiles[0].add(a.x + k, stride, steps + k * kPanelRows, apart);
    if (k < columns) tiles[0].template add<kFirst>(a.x + k, stride, steps + k * kPanelRows, apart);
    PHALANX_UNROLL for (int i = 0; i < Rows * kVectors; ++i) {
      Vec sum = tiles[0].sums[i / kVectors][i % kVectors];
      PHALANX_UNROLL for (int s = 1; s < kStreams; ++s) sum += tiles[s].sums[i / kVectors][i % kVectors];
      store(to + i / kVectors * shrunk_.stride + i % kVectors * kLanes, sum);
    }
  }

  Streams a_streams(const Group& group, int64_t panel) const {
    return {a_of(group.slot) + panel * arranged_.panel_size, bank_.columns / (2 * kStreams) * kStep};
  }

  // The B of the first part from `part` on that the group's adapter has, or else `after`.
  Streams b_streams(const Group& group, int64_t part, Streams after) const {
    for (int64_t p = 0, panel = 0; p < bank_.parts; panel += ceil_div(bank_.rows(p++), kPanelRows)) {
      if (const int64_t rank = bank_.places[2 * (group.slot * bank_.table_stride + p) + 1]; rank && p >= part) {
        const int64_t length = ceil_div(bank_.rows(p), kStreams * kPanelRows);
        return {a_of(group.slot) + find(panel).b_start, length * kPanelRows * rank};
      }
    }
    return after;
  }

  // Fills `early_` for a group. `after` is what this thread will read next.
  void expand_early(const Group& group, Streams after) const {
    float* to = early_ + group.begin * early_stride_;
    for (int64_t part = 0; part < bank_.parts; ++part) {
      const int32_t* const place = bank_.places + 2 * (group.slot * bank_.table_stride + part);
      const int64_t panels = ceil_div(bank_.rows(part), kPanelRows), rank = place[1];
      with_count<kGroupRows>(rank ? group.height : 0, [&](auto rows) {
        const Lookahead ahead{b_streams(group, part, after), b_streams(group, part + 1, after)};
        early_rows<rows()>(shrunk_.x + group.begin * shrunk_.stride + place[0], rank, panels, ahead, to);
      });
      to += panels * kPanelRows;
    }
  }

  template <int Rows>
  __attribute__((noinline)) void early_rows(const Factor* inputs, int64_t rank, int64_t panels, const Lookahead ahead,
                                            float* to) const {
    const int64_t stride = shrunk_.stride, to_stride = early_stride_, length = ceil_div(panels, kStreams);
    for (int64_t panel = 0, done = 0; panel < length; ++panel) {
      int64_t apart[kStreams], rows[kStreams];
      PHALANX_UNROLL for (int s = 0; s < kStreams; ++s) {
        // A stream that has ended repeats the first.
        const int64_t offset = panel + s * length < panels ? s * length * kPanelRows : 0;
        apart[s] = offset * rank, rows[s] = panel * kPanelRows + offset;
      }
      Tile<Rows, kStreams> tile;
      tile.clear();
      for (int64_t k = 0; k < rank; k += 2, done += kStep) {
        ahead.fetch(done);
        tile.add(inputs + k, stride, ahead.own.start + done, apart);
      }
      PHALANX_UNROLL for (int r = 0; r < Rows; ++r) {
        PHALANX_UNROLL for (int v = 0; v < kStreams * kVectors; ++v) {
          float* const place = to + r * to_stride + rows[v / kVectors] + v % kVectors * kLanes;
          // Another core may have read the coming lines last.
          prefetch_to_write(place + 4 * kPanelRows);
          store(place, tile.sums[r][v]);
        }
      }
    }
  }

  void add_early(const Place& place, int64_t token, int64_t height, float* sums, int64_t stride) const {
    const float* const products = early_ + place.whole_panel * kPanelRows;
    for (int64_t t = token; t < token + height; ++t, sums += stride) {
      const int64_t entry = slots_[t] * bank_.table_stride + place.part;
      if (sorted_at_[t] < 0 || !bank_.places[2 * entry + 1]) continue;
      const float* const own = products + sorted_at_[t] * early_stride_;
      __builtin_prefetch(own + kPanelRows);
      PHALANX_UNROLL for (int i = 0; i < kPanelRows; i += kLanes) {
        store(sums + i, multiply_add(load(own + i), splat(bank_.scales[entry]), load(sums + i)));
      }
    }
  }

  template <int Rows>
  PHALANX_INLINE void expand_rows(const Place& place, int64_t slot, int64_t at, float* sums, int64_t stride) const {
    const int64_t entry = slot * bank_.table_stride + place.part, rank = bank_.places[2 * entry + 1], apart[1] = {};
    if (!rank) return;
    const Element* step = a_of(slot) + place.b_start + place.panel * kPanelRows * rank;
    const Factor* const inputs = shrunk_.x + at * shrunk_.stride + bank_.places[2 * entry];
    Tile<Rows, 1> tile;
    tile.clear();
    for (int64_t k = 0; k < rank; k += 2, step += kStep) {
      // This thread's next chunk has the next panel.
      __builtin_prefetch(step + kPanelRows * rank);
      tile.add(inputs + k, shrunk_.stride, step, apart);
    }
    const Vec scale = splat(bank_.scales[entry]);
    PHALANX_UNROLL for (int i = 0; i < Rows * kVectors; ++i) {
      float* const to = sums + i / kVectors * stride + i % kVectors * kLanes;
      store(to, multiply_add(tile.sums[i / kVectors][i % kVectors], scale, load(to)));
    }
  }

  const LowRankBank& bank_;
  const int32_t* const slots_;
  const int64_t tokens_;
  // The inputs in the order of their slots, and their products with A.
  const Dense<Element> arranged_, shrunk_;
  // The tokens in that order, and each token's place in it, or -1.
  int32_t *const order_, *const sorted_at_;
  // The products with B in that order, if they are taken early.
  float* early_;
  const int64_t early_stride_;
};

template <class Element>
void add_low_rank(Pool& pool, const float* x, int64_t tokens, const LowRankBank* bank, const int32_t* slots,
                  char* scratch, float* early, float* out, int64_t out_stride) {
  LowRank<Element> terms(*bank, slots, tokens, scratch, early);
  if (terms.shrink(pool, x, bank->columns, false)) terms.expand_all(pool, out, out_stride);
}

// Adds the bias and the terms to a product's sums, and hands them to a Sink that has no bias.
template <class Element, class Sink>
struct AdaptedOutputs {
  static constexpr int64_t kMostHeight = 12;

  const LowRank<Element>& terms;
  const Sink& sink;
  const float* bias;
  int64_t first_panel, rows = sink.rows;

  __attribute__((noinline)) void put(const float* sums, int64_t sums_stride, int64_t token, int64_t height,
                                     int64_t panel) const {
    alignas(kCacheLine) float adapted[kMostHeight * kPanelRows];
    const Outputs biased{adapted, bias ? bias + (first_panel + panel) * kPanelRows : nullptr,
                         bias ? rows - panel * kPanelRows : kPanelRows, nullptr, kPanelRows};
    // The lanes past a last short panel would otherwise be whatever the stack held.
    if (biased.rows < kPanelRows) std::fill_n(adapted, height * kPanelRows, 0);
    biased.put(sums, sums_stride, 0, height, 0);
    terms.expand(terms.find(first_panel + panel), token, height, adapted, kPanelRows);
    sink.put(adapted, kPanelRows, token, height, panel);
  }
};

// Cuts a product as `multiply` does, and calls body(run, the band's first token, how far apart a tile's panels are,
// their number) for each chunk. The body then calls run(method, sink).
template <class Method, class Body>
void for_each_band(Pool& pool, const Method& method, int64_t tokens, int64_t rows, const Pacing& pacing,
                   const Body& body) {
  with_tile_of(method, tokens, pacing, [&](auto most_rows, auto panels) {
    static_assert(most_rows() <= 12, "AdaptedOutputs has room for no higher tile.");
    const int64_t apart = ceil_div(ceil_div(rows, kPanelRows), panels());
    const Bands bands(tokens, most_rows(), method.token_bytes, 0, pacing.band_bytes);
    pool.for_each(bands.count * apart, [&](int64_t chunk) {
      const int64_t first_tile = bands.first_tile(chunk / apart), end_tile = bands.first_tile(chunk / apart + 1);
      const auto run = [&](const Method& own, const auto& sink) {
        multiply_band<most_rows(), panels()>(own, bands, first_tile, end_tile, chunk % apart, sink, pacing.lead_bytes);
      };
      body(run, bands.first_token(first_tile), apart, panels);
    });
  });
}

// As linear_into, with the terms.
template <class Element, class Method>
void low_rank_linear_into(Pool& pool, const Input<Element>* x, int64_t stride, int64_t tokens, const char* packed,
                          const float* bias, int64_t rows, int64_t columns, const Pacing* pacing,
                          const LowRankBank* bank, const int32_t* slots, char* scratch, float* early, float* out,
                          int64_t out_stride) {
  LowRank<Element> terms(*bank, slots, tokens, scratch, early);
  if (const bool has_terms = terms.shrink(pool, x, stride, true); !(has_terms && bank->is_aligned())) {
    linear_into<Method>(pool, x, stride, tokens, packed, bias, rows, columns, pacing, out, out_stride);
    if (has_terms) terms.expand_all(pool, out, out_stride);
    return;
  }
  const Method method = Method::from_panel(x, stride, packed, 0, columns);
  const Outputs outputs{out, nullptr, rows, nullptr, out_stride};
  for_each_band(pool, method, tokens, rows, Pacing::of(pacing), [&](const auto& run, int64_t, int64_t, auto) {
    run(method, AdaptedOutputs<Element, Outputs>{terms, outputs, bias, 0});
  });
}

// As gate_into, with the terms added before the activation. The parts are whole panels.
template <class Element, class Method>
void low_rank_gate_into(Pool& pool, const Input<Element>* x, int64_t stride, int64_t tokens, const char* packed,
                        const float* bias, int64_t width, int64_t columns, int64_t is_gelu, const Pacing* given,
                        const LowRankBank* bank, const int32_t* slots, char* scratch, float* early,
                        int64_t out_stride, int64_t is_rounded, char* out) {
  LowRank<Element> terms(*bank, slots, tokens, scratch, early);
  if (!terms.shrink(pool, x, stride, true)) {
    return gate_into<Method>(pool, x, stride, tokens, packed, bias, width, columns, is_gelu, given, out_stride,
                             is_rounded, out);
  }
  const Operand operand{out, out_stride, is_rounded};
  const int64_t half = width / kPanelRows;
  const Method halves[] = {Method::from_panel(x, stride, packed, 0, columns),
                           Method::from_panel(x, stride, packed, half, columns)};
  Pacing pacing = Pacing::of(given);
  pacing.band_bytes = std::min(pacing.band_bytes, kMostGatedTokens * halves[0].token_bytes);
  const auto gate_band = [&](const auto& run, int64_t token, int64_t apart, auto panels) {
    alignas(kCacheLine) float gates[panels() * kMostGatedTokens * kPanelRows];
    for (int64_t second = 0; second < 2; ++second) {
      const GatedOutputs outputs{gates, nullptr, width, apart, token, is_gelu, second ? &operand : nullptr};
      run(halves[second], AdaptedOutputs<Element, GatedOutputs>{terms, outputs, bias, second * half});
    }
  };
  for_each_band(pool, halves[0], tokens, width, pacing, gate_band);
}

}  // namespace
}  // namespace phalanx
