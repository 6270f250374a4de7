// Kernels as data, so that calls to them can be stored and replayed.
//
// A kernel is a function of a Pool and then of pointers, int64_t and float. A stored call is one Word an argument.
#pragma once

#include <cstdint>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "pool.h"

namespace phalanx {

struct Kernel;

union Word {
  const Kernel* kernel;
  int64_t integer;  // or an address
  float real;

  template <class T>
  T as() const {
    if constexpr (std::is_pointer_v<T>) return reinterpret_cast<T>(integer);
    else if constexpr (std::is_same_v<T, float>) return real;
    else return integer;
  }
};

struct Kernel {
  std::string_view name;
  int arity;
  const bool* is_real;  // [arity]
  void (*call)(Pool&, const Word* arguments);
};

template <auto Function>
struct Binding;

template <class... Parameters, void (*Function)(Pool&, Parameters...)>
struct Binding<Function> {
  static constexpr bool is_real[] = {std::is_same_v<Parameters, float>...};

  template <size_t... I>
  static void unpack(Pool& pool, const Word* arguments, std::index_sequence<I...>) {
    Function(pool, arguments[I].template as<Parameters>()...);
  }
  static void call(Pool& pool, const Word* arguments) {
    unpack(pool, arguments, std::index_sequence_for<Parameters...>{});
  }
  static constexpr Kernel named(std::string_view name) { return {name, sizeof...(Parameters), is_real, call}; }
};

template <size_t N>
const Kernel* find_in(const Kernel (&table)[N], std::string_view name) {
  for (const Kernel& kernel : table) {
    if (kernel.name == name) return &kernel;
  }
  return nullptr;
}

struct InstructionSet {
  const char* name;
  bool (*is_supported)();
  // Null for a name or a type that it does not have.
  const Kernel* (*find)(std::string_view dtype, std::string_view name);
};

// Those that this processor has, fastest first.
std::vector<const InstructionSet*> supported_sets();
const Kernel* find_collective(std::string_view name);

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace phalanx
