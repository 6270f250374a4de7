// Compact weights: panels of bfloat16 (element.h) in about 11.3 or 12 bits a weight, with nothing lost.
//
// A weight's high byte has its sign and most of its exponent, so it takes few values in one panel. The low byte is
// kept, and the high byte becomes a code for the panel's table of the most common ones. A weight whose high byte is not
// in the table is an *exception*, and that byte goes into the panel's list.
//
//   With PHALANX_BYTE_EXPAND    3 bits. Code 0 takes the list's next byte, as about 1 weight in 25 does.
//   Otherwise                   4 bits. The list has a place and a byte for each exception, about 1 weight in 5,000.
//
// A panel is a header and then its units. A *unit* is two vectors of words: their low bytes, and then their codes. All
// lists follow the last panel. The columns must be a multiple of kCompactColumns.
#pragma once

#include "element.h"

#ifdef PHALANX_BYTE_SHUFFLES
namespace phalanx {
namespace {

constexpr int kCompactColumns = 32;
constexpr int kUnitWeights = sizeof(Octets), kUnitColumns = kUnitWeights / kPanelRows;

struct PanelHeader {
  uint8_t table[16];
  // In bytes from the first panel, twice. Damaged memory must give wrong numbers, as it does in plain panels, and no
  // wild address: a worker that crashed at each step would never get to compare its checksums.
  int64_t list, list_again;
};

#ifdef PHALANX_BYTE_EXPAND
constexpr int kCodeBytes = kUnitWeights * 3 / 8, kFirstCode = 1, kCodes = 8, kExceptionBytes = 1, kListEndBytes = 0;

// Gives a panel's high bytes, one unit after another. It reads up to a vector past the codes and past the list.
struct HighBytes {
  Octets table;
  const char* list;

  PHALANX_INLINE Octets next(const char* codes, uint32_t) {
    // Each 8 bytes get the 3 that hold their codes. The table repeats, so the bits above a code do not matter.
    using Longs = uint64_t __attribute__((vector_size(64)));
    constexpr Longs kSources = Longs{0, 1, 2, 3, 4, 5, 6, 7} * 0x030303 + 0x020100;
    const __m512i spread = _mm512_permutexvar_epi8(__m512i(kSources), _mm512_castsi256_si512(read<__m256i>(codes)));
    const __m512i indices = _mm512_multishift_epi64_epi8(_mm512_set1_epi64(0x15120F0C09060300), spread);
    const __mmask64 listed = _mm512_testn_epi8_mask(indices, _mm512_set1_epi8(7));
    const __m512i common = _mm512_permutexvar_epi8(indices, __m512i(table));
    const __m512i high = _mm512_mask_expand_epi8(common, listed, read<__m512i>(list));
    list += __builtin_popcountll(listed);
    return Octets(high);
  }
};

PHALANX_INLINE void put_codes(Octets codes, char* to) {
  const auto words = read<std::array<uint64_t, 8>>(&codes);
  PHALANX_UNROLL for (int i = 0; i < 8; ++i) {
    const uint32_t bits = _pext_u64(words[i], 0x0707070707070707);
    std::memcpy(to + 3 * i, &bits, 3);
  }
}

PHALANX_INLINE void put_exceptions(Octets high, uint64_t listed, uint32_t, char* list) {
  const uint64_t filled = _pext_u64(~0ull, listed);
  _mm512_mask_storeu_epi8(list, filled, _mm512_maskz_compress_epi8(listed, __m512i(high)));
}
#else
// An exception is a word: its place among the panel's bytes, above its byte. A word of all ones ends a list.
constexpr int kCodeBytes = kUnitWeights / 2, kFirstCode = 0, kCodes = 16, kExceptionBytes = 4, kListEndBytes = 4;

template <class Vector, size_t... I>
constexpr Vector counting(std::index_sequence<I...>) {
  return Vector{I...};
}

struct HighBytes {
  Octets table;
  const char* list;

  // `end` is the place of the next unit's first byte.
  PHALANX_INLINE Octets next(const char* codes, uint32_t end) {
    constexpr Bits kShifts = counting<Bits>(std::make_index_sequence<kLanes>{}) / (kLanes / 2) * 4;
    Octets high = shuffle(table, Octets(Bits(repeat<kCodeBytes>(codes)) >> kShifts) & 15);
    for (uint32_t entry; __builtin_expect((entry = read<uint32_t>(list)) < end << 8, 0); list += 4) {
      constexpr Octets kPlaces = counting<Octets>(std::make_index_sequence<kUnitWeights>{});
      high = kPlaces == uint8_t((entry >> 8) % kUnitWeights) ? Octets{} + uint8_t(entry) : high;
    }
    return high;
  }
};

PHALANX_INLINE void put_codes(Octets codes, char* to) {
  using Half = uint32_t __attribute__((vector_size(kCodeBytes)));
  write(to, read<Half>(&codes) | read<Half>(reinterpret_cast<const char*>(&codes) + kCodeBytes) << 4);
}

PHALANX_INLINE void put_exceptions(Octets high, uint64_t listed, uint32_t start, char* list) {
  for (; listed; listed &= listed - 1, list += 4) {
    const uint32_t lane = __builtin_ctzll(listed);
    write(list, (start + lane) << 8 | high[lane]);
  }
}
#endif

constexpr int kUnitBytes = kUnitWeights + kCodeBytes;
// After the last list. A reader may take one unit more than its panel has.
constexpr int kSpareBytes = 2 * kUnitWeights;

constexpr int64_t compact_panel_bytes(int64_t columns) {
  return sizeof(PanelHeader) + columns / kUnitColumns * kUnitBytes;
}

// Gives the words of a panel, front to back.
struct PanelReader {
  const char* unit;
  HighBytes high;

  PHALANX_INLINE void open(const char* packed, int64_t panel, int64_t columns) {
    const auto* const header = reinterpret_cast<const PanelHeader*>(packed + panel * compact_panel_bytes(columns));
    unit = reinterpret_cast<const char*>(header + 1);
    high = {repeat<16>(header->table), packed + (header->list == header->list_again ? header->list : 0)};
  }

  PHALANX_INLINE void prefetch(int64_t lead) const {
    __builtin_prefetch(unit + lead);
    if (kUnitBytes > kCacheLine) __builtin_prefetch(unit + lead + kUnitBytes / 2);
    __builtin_prefetch(high.list + 4 * kCacheLine);
  }

  // `column` is the unit's first.
  PHALANX_INLINE void next(int64_t column, Bits (&words)[2]) {
    interleave(read<Octets>(unit), high.next(unit + kUnitWeights, (column + kUnitColumns) * kPanelRows), words);
    unit += kUnitBytes;
  }
};

// The rows of a matrix that make one panel. The last row stands in for those that are missing.
struct PanelRows {
  const BFloat16* first;
  int64_t present, columns, stride;

  PanelRows(const BFloat16* matrix, int64_t rows, int64_t columns, int64_t stride, int64_t panel)
      : first(matrix + panel * kPanelRows * stride),
        present(rows - panel * kPanelRows),
        columns(columns),
        stride(stride) {}

  const BFloat16* row(int64_t i) const { return first + std::min(i, present - 1) * stride; }

  // Calls body(low bytes, codes, high bytes, exceptions) for each unit. Unless InOrder, any weight can be in any unit.
  template <bool InOrder, class Body>
  PHALANX_INLINE void encode(const uint8_t* table, const Body& body) const {
    for (int64_t k = 0; k < columns; k += kCompactColumns) {
      alignas(kCacheLine) BFloat16 steps[kCompactColumns * kPanelRows];
      for (int i = 0; i < kPanelRows; ++i) {
        __builtin_prefetch(row(i) + k + 4 * kCompactColumns);
        if (InOrder) put_row(row(i) + k, kCompactColumns, steps, i);
        else std::memcpy(steps + i * kCompactColumns, row(i) + k, kCompactColumns * sizeof(BFloat16));
      }
      for (const BFloat16* unit = steps; unit < std::end(steps); unit += kUnitWeights) {
        const Bits a = read<Bits>(unit), b = read<Bits>(unit + kUnitWeights / 2);
        const Octets high = low_bytes(a >> 8, b >> 8);
        Octets codes = Octets{} + 0x80;
        PHALANX_UNROLL for (uint8_t code = kFirstCode; code < kCodes; ++code) {
          codes = high == table[code] ? Octets{} + code : codes;
        }
        body(low_bytes(a, b), codes & 15, high, top_bits(codes));
      }
    }
  }

  // From a sample. Among bytes that are equally rare in it, those near the usual magnitude win.
  void choose_table(uint8_t* table) const {
    constexpr int kSamples = 48;
    int32_t scores[256] = {};
    for (int i = 0; i < kPanelRows; ++i) {
      for (int64_t s = 0; s < kSamples; ++s) {
        scores[row(i)[(s * kPanelRows + i) * columns / (kSamples * kPanelRows)].bits >> 8] += 1 << 20;
      }
    }
    const int usual = (std::max_element(scores, scores + 256) - scores) % 128;
    // A score is a count, above a nearness, above the byte itself.
    for (int byte = 0; byte < 256; ++byte) scores[byte] += (1024 - std::abs(4 * (byte % 128 - usual) + 9)) << 8 | byte;
    for (int code = kFirstCode; code < kCodes; ++code) {
      int32_t best = 0;
      for (const int32_t score : scores) best = std::max(best, score);
      scores[table[code] = best % 256] = 0;
    }
    for (int code = kCodes; code < 16; ++code) table[code] = table[code - kCodes];
  }
};

// Fills `headers` [panels], and `size` with the bytes that `pack_compact` will write. Limited by reading the matrix.
void plan_compact(Pool& pool, const BFloat16* matrix, int64_t rows, int64_t columns, int64_t stride,
                  PanelHeader* headers, int64_t* size) {
  const int64_t panels = ceil_div(rows, kPanelRows);
  for_each_row(pool, panels, columns * kPanelRows, [&](int64_t panel) {
    const PanelRows source(matrix, rows, columns, stride, panel);
    PanelHeader header{};
    source.choose_table(header.table);
    source.encode<false>(header.table, [&](Octets, Octets, Octets, uint64_t listed) PHALANX_LAMBDA {
      header.list += __builtin_popcountll(listed) * kExceptionBytes;
    });
    headers[panel] = header;
  });
  int64_t end = panels * compact_panel_bytes(columns);
  for (PanelHeader* header = headers; header < headers + panels; ++header) {
    const int64_t bytes = header->list + kListEndBytes;
    header->list = header->list_again = end;
    end += bytes;
  }
  *size = end + kSpareBytes;
}

// The matrix may map a file that has been overwritten since the plan. That load will be dropped, but until then no list
// may outgrow its place.
void pack_compact(Pool& pool, const BFloat16* matrix, int64_t rows, int64_t columns, int64_t stride,
                  const PanelHeader* headers, int64_t size, char* packed) {
  const int64_t panels = ceil_div(rows, kPanelRows);
  for_each_row(pool, panels, columns * kPanelRows, [&](int64_t panel) {
    const PanelHeader header = headers[panel];
    const int64_t next_list = panel + 1 < panels ? headers[panel + 1].list : size - kSpareBytes;
    const char* const end = packed + next_list - kListEndBytes;
    char *to = packed + panel * compact_panel_bytes(columns), *list = packed + header.list;
    write(to, header);
    to += sizeof header;
    uint32_t place = 0;
    const auto put = [&](Octets low, Octets codes, Octets high, uint64_t listed) PHALANX_LAMBDA {
      write(to, low);
      put_codes(codes, to + kUnitWeights);
      const int64_t bytes = __builtin_popcountll(listed) * kExceptionBytes;
      if (bytes <= end - list) put_exceptions(high, listed, place, list), list += bytes;
      to += kUnitBytes, place += kUnitWeights;
    };
    PanelRows(matrix, rows, columns, stride, panel).encode<true>(header.table, put);
    std::memset(list, 0xFF, kListEndBytes);
  });
  std::memset(packed + size - kSpareBytes, 0xFF, kSpareBytes);
}

// As `embed` in weights.h.
void embed_compact(Pool& pool, const int32_t* token_ids, int64_t tokens, const char* packed, int64_t rows,
                   int64_t columns, int64_t first_id, float* out) {
  for_each_row(pool, tokens, columns * kPanelRows, [&](int64_t t) {
    const int64_t row = token_ids[t] - first_id;
    float* const to = out + t * columns;
    if (row < 0 || row >= rows) return void(std::memset(to, 0, columns * sizeof(float)));
    PanelReader reader;
    reader.open(packed, row / kPanelRows, columns);
    for (int64_t k = 0; k < columns; k += kUnitColumns) {
      Bits words[2];
      reader.next(k, words);
      const char* const own = reinterpret_cast<const char*>(words) + row % kPanelRows * sizeof(uint32_t);
      for (int step = 0; step < kUnitColumns / 2; ++step) {
        const uint32_t word = read<uint32_t>(own + step * kStep * sizeof(BFloat16));
        write(to + k + 2 * step, word << 16);
        write(to + k + 2 * step + 1, word & 0xFFFF0000u);
      }
    }
  });
}

}  // namespace
}  // namespace phalanx
#endif
