// The two kernels that decoding spends its time in on a CPU. cpu.py compiles and calls them.
// They include no header of torch's, so they compile in seconds, and run on torch's threads.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#ifdef __AVX512BF16__
#include <immintrin.h>
#endif

#if defined(__AVX512F__)
constexpr int LANES = 16;
#elif defined(__AVX__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif
typedef float Vector __attribute__((vector_size(4 * LANES)));

typedef void (*Task)(int64_t begin, int64_t end, void* context);
typedef int32_t (*ParallelFor)(int64_t begin, int64_t end, int64_t grain, Task, void* context);

template <class Work>
static void parallel(ParallelFor parallel_for, int64_t count, Work work) {
  Task task = [](int64_t begin, int64_t end, void* context) {
    for (int64_t i = begin; i < end; i++) (*static_cast<Work*>(context))(i);
  };
  parallel_for(0, count, 1, task, &work);
}

// The thin product, y = x @ w.T for few rows of x.
//
// A BLAS first copies w into a layout of its own, which costs as much as the product. Here x is
// transposed instead, so that one vector holds one column of LANES rows, and w is read once, in
// place. A row's result does not depend on the other rows.

constexpr int OUTPUTS = 6;  // With two vectors of rows, the sums fill 12 of AVX2's 16 registers.

// A lane of x and an entry of w hold one fp32 number, or two bfloat16 numbers.
struct Fp32 {
  typedef float Entry;
  typedef float Result;
  static Vector add_product(Vector sum, Entry w, Vector x) { return sum + w * x; }
  static Result round(float sum) { return sum; }
};

#ifdef __AVX512BF16__
struct Bfloat16 {
  typedef int32_t Entry;
  typedef uint16_t Result;
  static Vector add_product(Vector sum, Entry w, Vector x) {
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
static void product_tile(const Vector* x, const typename Type::Entry* w, int64_t inputs,
                         float (*y)[2 * LANES]) {
  Vector sums[OUTPUTS][VECTORS] = {};
  for (int64_t k = 0; k < inputs; k++) {
    __builtin_prefetch(w + (inputs + k) * OUTPUTS);  // The next tile.
    for (int o = 0; o < OUTPUTS; o++)
      for (int v = 0; v < VECTORS; v++)
        sums[o][v] = Type::add_product(sums[o][v], w[o * inputs + k], x[2 * k + v]);
  }
  for (int o = 0; o < OUTPUTS; o++)
    for (int v = 0; v < VECTORS; v++) {
      Vector sum = sums[o][v];
      std::memcpy(y[o] + v * LANES, &sum, sizeof sum);
    }
}

// `inputs` counts entries. w has at least OUTPUTS rows.
template <class Type, class Entry = typename Type::Entry>
static void thin_product(ParallelFor parallel_for, const Entry* x, const Entry* w,
                         typename Type::Result* y, int64_t rows, int64_t inputs, int64_t outputs) {
  constexpr int PANEL = 2 * LANES;
  int64_t panels = (rows + PANEL - 1) / PANEL;
  std::vector<Vector> transposed(panels * inputs * 2);
  parallel(parallel_for, panels, [&](int64_t panel) {
    char* to = reinterpret_cast<char*>(&transposed[panel * inputs * 2]);
    int64_t count = std::min<int64_t>(PANEL, rows - panel * PANEL);
    for (int64_t k = 0; k < inputs; k++)
      for (int64_t r = 0; r < count; r++)
        std::memcpy(to + 4 * (k * PANEL + r), x + (panel * PANEL + r) * inputs + k, 4);
  });
  parallel(parallel_for, (outputs + OUTPUTS - 1) / OUTPUTS, [&](int64_t tile) {
    // A last tile that would be short starts earlier, and writes only its own outputs.
    int64_t first = std::min(tile * OUTPUTS, outputs - OUTPUTS);
    for (int64_t panel = 0; panel < panels; panel++) {
      int64_t count = std::min<int64_t>(PANEL, rows - panel * PANEL);
      float sums[OUTPUTS][PANEL];
      auto multiply = count > LANES ? product_tile<Type, 2> : product_tile<Type, 1>;
      multiply(&transposed[panel * inputs * 2], w + first * inputs, inputs, sums);
      for (int64_t r = 0; r < count; r++)
        for (int64_t o = tile * OUTPUTS - first; o < OUTPUTS; o++)
          y[(panel * PANEL + r) * outputs + first + o] = Type::round(sums[o][r]);
    }
  });
}

extern "C" void thin_product_float32(ParallelFor parallel_for, const float* x, const float* w,
                                     float* y, int64_t rows, int64_t inputs, int64_t outputs) {
  thin_product<Fp32>(parallel_for, x, w, y, rows, inputs, outputs);
}

#ifdef __AVX512BF16__
extern "C" void thin_product_bfloat16(ParallelFor parallel_for, const int32_t* x, const int32_t* w,
                                      uint16_t* y, int64_t rows, int64_t inputs, int64_t outputs) {
  thin_product<Bfloat16>(parallel_for, x, w, y, rows, inputs / 2, outputs);
}
#endif

// Paged attention. paged.py describes the arguments.

constexpr int BLOCK = 16;

struct Attention {
  const float* query;
  const void* cache;
  const int32_t *prompt_blocks, *prompt_lengths, *spans, *own_blocks, *own_lengths;
  const float* sinks;
  float* result;
  int64_t rows, heads, key_heads, size, prompt_width, own_width, window, bfloat16;
  float scale, softcap;
};

// One query's softmax so far: its highest logit, and the sum of exp(logit - highest).
struct Softmax {
  float highest = -1e30f, total = 0;
};

// Heads are read eight numbers at a time, so their size must be a multiple of eight.
typedef float Eight __attribute__((vector_size(32), aligned(4), may_alias));
typedef int32_t EightIntegers __attribute__((vector_size(32)));

static inline float sum_of(Eight x) {
  return ((x[0] + x[4]) + (x[2] + x[6])) + ((x[1] + x[5]) + (x[3] + x[7]));
}

// exp(x) for x from -60 to 0, as 2^n exp(r) with n = round(x / log 2), and exp(r) by its series.
static inline Eight exp_of(Eight x) {
  EightIntegers n = __builtin_convertvector(x * 1.44269504f - 0.5f, EightIntegers);
  Eight whole = __builtin_convertvector(n, Eight);
  Eight r = (x - whole * 0.693359375f) + whole * 2.12194440e-4f, series = r * (1.f / 7) + 1;
  for (int term = 6; term > 0; term--) series = series * r * (1.f / term) + 1;
  return series * (Eight)((n + 127) << 23);
}

// Adds the keys from `first` to `count` of one block to a query's softmax and weighted sum.
// SIZE is the size of a head where that is one of the usual two, and else 0.
template <int SIZE>
static void attend_block(const Attention& a, const float* query, const float* keys,
                         const float* values, int first, int count, Softmax& softmax, float* sum) {
  const int64_t size = SIZE ? SIZE : a.size;
  float weights[BLOCK], highest = softmax.highest;
  std::fill(weights, weights + BLOCK, -1e30f);
  for (int t = first; t < count; t++) {
    Eight products = {};
    for (int64_t d = 0; d < size; d += 8)
      products += *(const Eight*)(query + d) * *(const Eight*)(keys + t * size + d);
    weights[t] = a.scale * sum_of(products);
  }
  if (a.softcap)
    for (int t = first; t < count; t++) weights[t] = a.softcap * std::tanh(weights[t] / a.softcap);
  for (int t = first; t < count; t++) highest = std::max(highest, weights[t]);
  for (float& weight : weights) weight = std::max(weight - highest, -60.f);
  Eight* halves = (Eight*)weights;
  halves[0] = exp_of(halves[0]), halves[1] = exp_of(halves[1]);
  float kept = highest == softmax.highest ? 1 : std::exp(softmax.highest - highest);
  softmax = {highest, softmax.total * kept + sum_of(halves[0] + halves[1])};
  constexpr int HELD = SIZE ? 8 : 1;  // So many vectors of the sum stay in registers at a time.
  for (int64_t d = 0; d < size; d += 8 * HELD) {
    Eight held[HELD];
    for (int i = 0; i < HELD; i++) held[i] = ((Eight*)(sum + d))[i] * kept;
    for (int t = first; t < count; t++)
      for (int i = 0; i < HELD; i++) held[i] += weights[t] * ((const Eight*)(values + t * size + d))[i];
    for (int i = 0; i < HELD; i++) ((Eight*)(sum + d))[i] = held[i];
  }
}

// The keys (kind 0) or values (kind 1) of one block and head, in fp32.
static const float* read_block(const Attention& a, int64_t block, int kind, int64_t head,
                               std::vector<float>& widened) {
  int64_t count = BLOCK * a.size, start = ((block * 2 + kind) * a.key_heads + head) * count;
  if (!a.bfloat16) return static_cast<const float*>(a.cache) + start;
  widened.resize(count);
  for (int64_t i = 0; i < count; i++) {
    uint32_t bits = uint32_t(static_cast<const uint16_t*>(a.cache)[start + i]) << 16;
    std::memcpy(&widened[i], &bits, sizeof bits);
  }
  return widened.data();
}

// Blocks lie anywhere, so the processor cannot foresee the next one.
static void prefetch_block(const Attention& a, int64_t block, int64_t head) {
  int64_t bytes = BLOCK * a.size * (a.bfloat16 ? 2 : 4);
  for (int kind = 0; kind < 2; kind++) {
    auto start = static_cast<const char*>(a.cache) + ((block * 2 + kind) * a.key_heads + head) * bytes;
    for (int64_t line = 0; line < bytes; line += 64) __builtin_prefetch(start + line, 0, 2);
  }
}

// The `span` rows from `row` on attend to the same `length` keys, the first at position `start`.
static void attend_part(const Attention& a, Softmax* softmaxes, int64_t row, int64_t span,
                        int64_t head, const int32_t* blocks, int64_t start, int64_t length) {
  auto attend = a.size == 64 ? attend_block<64> : a.size == 128 ? attend_block<128> : attend_block<0>;
  int64_t group = a.heads / a.key_heads;
  std::vector<float> wide_keys, wide_values;
  for (int64_t at = 0; at < length; at += BLOCK) {
    const float* keys = read_block(a, blocks[at / BLOCK], 0, head, wide_keys);
    const float* values = read_block(a, blocks[at / BLOCK], 1, head, wide_values);
    int64_t count = std::min<int64_t>(BLOCK, length - at);
    if (at + BLOCK < length) prefetch_block(a, blocks[at / BLOCK + 1], head);
    for (int64_t r = row; r < row + span; r++) {
      int64_t hidden = a.window ? a.prompt_lengths[r] + a.own_lengths[r] - a.window : 0;
      int64_t first = std::max<int64_t>(0, hidden - start - at);
      if (first >= count) continue;
      for (int64_t q = r * a.heads + head * group, end = q + group; q < end; q++)
        attend(a, a.query + q * a.size, keys, values, first, count, softmaxes[q],
               a.result + q * a.size);
    }
  }
}

// The result must hold zeros.
extern "C" void paged_attention(ParallelFor parallel_for, const Attention* arguments) {
  const Attention& a = *arguments;
  std::vector<Softmax> softmaxes(a.rows * a.heads);
  // Tasks go by head and then by row, which shares long and short rows evenly among the threads.
  parallel(parallel_for, a.key_heads * a.rows, [&](int64_t task) {
    int64_t head = task / a.rows, row = task % a.rows;
    if (a.spans[row])
      attend_part(a, softmaxes.data(), row, a.spans[row], head,
                  a.prompt_blocks + row * a.prompt_width, 0, a.prompt_lengths[row]);
  });
  parallel(parallel_for, a.key_heads * a.rows, [&](int64_t task) {
    int64_t head = task / a.rows, row = task % a.rows, group = a.heads / a.key_heads;
    attend_part(a, softmaxes.data(), row, 1, head, a.own_blocks + row * a.own_width,
                a.prompt_lengths[row], a.own_lengths[row]);
    for (int64_t h = head * group; h < (head + 1) * group; h++) {
      Softmax softmax = softmaxes[row * a.heads + h];
      float total = softmax.total + (a.sinks ? std::exp(a.sinks[h] - softmax.highest) : 0);
      for (int64_t d = 0; d < a.size; d++) a.result[(row * a.heads + h) * a.size + d] /= total;
    }
  });
}
