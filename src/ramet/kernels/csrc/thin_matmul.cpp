// The thin matmul, y = x @ w.T for few rows of x.
//
// A BLAS first copies w into a layout of its own, which costs as much as the matmul. Here x is
// transposed instead, so that one vector holds one column of LANES rows, and w is read once, in
// place. A row's result does not depend on the other rows.

#include "common.h"

#ifdef __AVX512BF16__
#include <immintrin.h>
#endif

constexpr int OUTPUTS = 6;  // With two vectors of rows, the sums fill 12 of AVX2's 16 registers.

// A lane of x and an entry of w hold one fp32 number, or two bfloat16 numbers.
struct Fp32 {
  typedef float Entry;
  typedef float Result;
  static Vector add_matmul(Vector sum, Entry w, Vector x) { return sum + w * x; }
  static Result round(float sum) { return sum; }
};

#ifdef __AVX512BF16__
struct Bfloat16 {
  typedef int32_t Entry;
  typedef uint16_t Result;
  static Vector add_matmul(Vector sum, Entry w, Vector x) {
    return _mm512_dpbf16_ps(sum, (__m512bh)x, (__m512bh)_mm512_set1_epi32(w));
  }
  static Result round(float sum) {  // To the nearest, and from a tie to the even one.
    uint32_t bits;
    std::memcpy(&bits, &sum, sizeof bits);
    return sum != sum ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};
#endif

template <class Type, int VECTORS>
static void matmul_tile(const Vector* x, const typename Type::Entry* w, int64_t inputs,
                         float (*y)[PANEL]) {
  Vector sums[OUTPUTS][VECTORS] = {};
  for (int64_t k = 0; k < inputs; k++) {
    __builtin_prefetch(w + (inputs + k) * OUTPUTS);  // The next tile.
    for (int o = 0; o < OUTPUTS; o++)
      for (int v = 0; v < VECTORS; v++)
        sums[o][v] = Type::add_matmul(sums[o][v], w[o * inputs + k], x[2 * k + v]);
  }
  for (int o = 0; o < OUTPUTS; o++)
    for (int v = 0; v < VECTORS; v++) {
      Vector sum = sums[o][v];
      std::memcpy(y[o] + v * LANES, &sum, sizeof sum);
    }
}

// `inputs` counts entries. w has at least OUTPUTS rows.
template <class Type, class Entry = typename Type::Entry>
static void thin_matmul(ParallelFor parallel_for, const Entry* x, const Entry* w,
                         typename Type::Result* y, int64_t rows, int64_t inputs, int64_t outputs) {
  int64_t panels = (rows + PANEL - 1) / PANEL;
  Buffer transposed;
  transposed.reserve(panels * inputs * PANEL);
  parallel(parallel_for, panels, [&](int64_t panel) {
    float* to = transposed.data + panel * inputs * PANEL;
    int64_t count = std::min<int64_t>(PANEL, rows - panel * PANEL);
    for (int64_t k = 0; k < inputs; k++)
      for (int64_t r = 0; r < count; r++)
        std::memcpy(to + k * PANEL + r, x + (panel * PANEL + r) * inputs + k, 4);
  });
  parallel(parallel_for, (outputs + OUTPUTS - 1) / OUTPUTS, [&](int64_t tile) {
    // A last tile that would be short starts earlier, and writes only its own outputs.
    int64_t first = std::min(tile * OUTPUTS, outputs - OUTPUTS);
    for (int64_t panel = 0; panel < panels; panel++) {
      int64_t count = std::min<int64_t>(PANEL, rows - panel * PANEL);
      float sums[OUTPUTS][PANEL];
      auto multiply = count > LANES ? matmul_tile<Type, 2> : matmul_tile<Type, 1>;
      multiply(transposed.vectors() + panel * inputs * 2, w + first * inputs, inputs, sums);
      for (int64_t r = 0; r < count; r++)
        for (int64_t o = tile * OUTPUTS - first; o < OUTPUTS; o++)
          y[(panel * PANEL + r) * outputs + first + o] = Type::round(sums[o][r]);
    }
  });
}

extern "C" void thin_matmul_float32(ParallelFor parallel_for, const float* x, const float* w,
                                     float* y, int64_t rows, int64_t inputs, int64_t outputs) {
  thin_matmul<Fp32>(parallel_for, x, w, y, rows, inputs, outputs);
}

#ifdef __AVX512BF16__
extern "C" void thin_matmul_bfloat16(ParallelFor parallel_for, const int32_t* x, const int32_t* w,
                                      uint16_t* y, int64_t rows, int64_t inputs, int64_t outputs) {
  thin_matmul<Bfloat16>(parallel_for, x, w, y, rows, inputs / 2, outputs);
}
#endif
