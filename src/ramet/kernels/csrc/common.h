// What the CPU's kernels share. cpu.py compiles and calls them.
// They include no header of torch's, so they compile in seconds, and run on torch's threads.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#if defined(__AVX512F__)
constexpr int LANES = 16;
#elif defined(__AVX__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif
constexpr int PANEL = 2 * LANES;
typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

// The logit of a key that a query does not see.
constexpr float HIDDEN = -1e30f;

typedef void (*Task)(int64_t begin, int64_t end, void* context);
typedef int32_t (*ParallelFor)(int64_t begin, int64_t end, int64_t grain, Task, void* context);

template <class Work>
static void parallel(ParallelFor parallel_for, int64_t count, Work work) {
  Task task = [](int64_t begin, int64_t end, void* context) {
    for (int64_t i = begin; i < end; i++) (*static_cast<Work*>(context))(i);
  };
  parallel_for(0, count, 1, task, &work);
}

// exp(x) for x up to 0, as 2^n exp(r) with n = round(x / log 2), and exp(r) by its series.
// Below -60 it is 0, which keeps subnormal numbers, and their slow arithmetic, out of the sums.
template <class Floats>
static inline Floats exp_of(Floats x) {
  typedef decltype(x < x) Integers;
  Integers vanishes = x < -60.f;
  x = vanishes ? Floats{} : x;
  Integers n = __builtin_convertvector(x * 1.44269504f - 0.5f, Integers);
  Floats whole = __builtin_convertvector(n, Floats);
  Floats r = (x - whole * 0.693359375f) + whole * 2.12194440e-4f, series = r * (1.f / 5040);
  for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f}) series = (series + term) * r;
  return vanishes ? Floats{} : (series + 1) * (Floats)((n + 127) << 23);
}

// Floats that start at a cache line, so that no vector of them lies in two.
class Buffer {
  struct alignas(64) Line {
    float numbers[16];
  };
  std::vector<Line> lines;

 public:
  float* data = nullptr;
  void reserve(int64_t count) {
    if (int64_t(lines.size()) * 16 <= count) lines.resize(count / 16 + 1);
    data = lines[0].numbers;
  }
  Vector* vectors() { return (Vector*)data; }
};
