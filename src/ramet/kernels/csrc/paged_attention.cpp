// Paged attention. paged.py describes the arguments.

#include "common.h"

constexpr int BLOCK = 16;

struct Attention {
  const float* query;
  const void* cache;
  const int32_t *prompt_blocks, *prompt_lengths, *num_sharing, *suffix_blocks, *suffix_lengths;
  const float* sinks;
  float* result;
  int64_t rows, heads, num_kv_heads, head_dim, prompt_width, suffix_width, window, bfloat16;
  float scale, softcap;
};

// One query's softmax so far: its highest logit, and the sum of exp(logit - highest).
struct Softmax {
  float highest = HIDDEN, total = 0;
};

// Heads are read eight numbers at a time, so head_dim must be a multiple of eight.
typedef float Eight __attribute__((vector_size(32), aligned(4), may_alias));

// The sums of neighbours: those of `a` in the first two places of each half, then those of `b`.
static inline Eight sum_pairs(Eight a, Eight b) {
  return Eight{a[0], a[2], b[0], b[2], a[4], a[6], b[4], b[6]} +
         Eight{a[1], a[3], b[1], b[3], a[5], a[7], b[5], b[7]};
}

// The sum of each of eight vectors.
static inline Eight sum_each(const Eight* x) {
  Eight a = sum_pairs(sum_pairs(x[0], x[1]), sum_pairs(x[2], x[3]));
  Eight b = sum_pairs(sum_pairs(x[4], x[5]), sum_pairs(x[6], x[7]));
  return Eight{a[0], a[1], a[2], a[3], b[0], b[1], b[2], b[3]} +
         Eight{a[4], a[5], a[6], a[7], b[4], b[5], b[6], b[7]};
}

// One block's keys and values for one head, in fp32.
struct Block {
  const float *keys, *values;
  const char *next_keys, *next_values;  // Blocks lie anywhere, so the processor cannot foresee these.
};

// Adds the keys from `first` to `count` of a block to a query's softmax and weighted sum.
// SIZE is head_dim where that is one of the usual two, and else 0.
template <int SIZE>
static void attend_block(const Attention& a, const float* query, const Block& block, int first,
                         int count, Softmax& softmax, float* sum) {
  const int64_t head_dim = SIZE ? SIZE : a.head_dim, item = a.bfloat16 ? 2 : 4;
  Eight halves[2];
  float* weights = (float*)halves;
  for (int half = 0; half < 2; half++) {
    Eight products[8] = {};
    for (int64_t d = 0; d < head_dim; d += 8) {
      for (int t = 0; t < 8; t++)
        products[t] += *(const Eight*)(query + d) * *(const Eight*)(block.keys + (8 * half + t) * head_dim + d);
      for (int64_t line = 0; line < item; line++)
        __builtin_prefetch(block.next_keys + 8 * (half * head_dim + d) * item + 64 * line, 0, 2);
    }
    halves[half] = a.scale * sum_each(products);
  }
  if (a.softcap)
    for (int t = first; t < count; t++) weights[t] = a.softcap * std::tanh(weights[t] / a.softcap);
  for (int half = 0; half < 2; half++) {
    Eight places = Eight{0, 1, 2, 3, 4, 5, 6, 7} + 8.f * half;
    halves[half] = (places >= float(first)) & (places < float(count)) ? halves[half] : Eight{} + HIDDEN;
  }
  Eight top = halves[0] > halves[1] ? halves[0] : halves[1];
  float highest = softmax.highest;
  for (int t = 0; t < 8; t++) highest = std::max(highest, top[t]);
  halves[0] = exp_of(halves[0] - highest), halves[1] = exp_of(halves[1] - highest);
  Eight both = halves[0] + halves[1];
  float kept = exp_of(Eight{} + (softmax.highest - highest))[0], total = softmax.total * kept;
  for (int t = 0; t < 4; t++) total += both[t] + both[t + 4];
  softmax = {highest, total};
  constexpr int HELD = SIZE ? 8 : 1;  // So many vectors of the sum stay in registers at a time.
  for (int64_t d = 0; d < head_dim; d += 8 * HELD) {
    Eight held[HELD];
    for (int i = 0; i < HELD; i++) held[i] = ((Eight*)(sum + d))[i] * kept;
    for (int t = first; t < count; t++) {
      for (int i = 0; i < HELD; i++) held[i] += weights[t] * ((const Eight*)(block.values + t * head_dim + d))[i];
      for (int64_t line = 0; line < HELD * item / 8; line++)
        __builtin_prefetch(block.next_values + (t * head_dim + d) * item + 64 * line, 0, 2);
    }
    for (int i = 0; i < HELD; i++) ((Eight*)(sum + d))[i] = held[i];
  }
}

// Where the keys (kind 0) or values (kind 1) of one block and head are.
static const char* find_block(const Attention& a, int64_t block, int kind, int64_t head) {
  int64_t bytes = BLOCK * a.head_dim * (a.bfloat16 ? 2 : 4);
  return static_cast<const char*>(a.cache) + ((block * 2 + kind) * a.num_kv_heads + head) * bytes;
}

static const float* in_fp32(const Attention& a, const char* stored, Buffer& widened) {
  if (!a.bfloat16) return (const float*)stored;
  int64_t count = BLOCK * a.head_dim;
  widened.reserve(count);
  typedef uint32_t Bits __attribute__((may_alias));
  Bits* __restrict bits = (Bits*)widened.data;
  for (int64_t i = 0; i < count; i++) bits[i] = uint32_t(((const uint16_t*)stored)[i]) << 16;
  return widened.data;
}

// `num_rows` rows from `row` on attend to the same `length` keys, the first at position `start`.
static void attend_part(const Attention& a, Softmax* softmaxes, int64_t row, int64_t num_rows,
                        int64_t head, const int32_t* blocks, int64_t start, int64_t length) {
  auto attend = a.head_dim == 64 ? attend_block<64> : a.head_dim == 128 ? attend_block<128> : attend_block<0>;
  int64_t group = a.heads / a.num_kv_heads;
  thread_local Buffer wide_keys, wide_values;
  for (int64_t at = 0; at < length; at += BLOCK) {
    int64_t now = blocks[at / BLOCK], next = at + BLOCK < length ? blocks[at / BLOCK + 1] : now;
    Block block = {in_fp32(a, find_block(a, now, 0, head), wide_keys),
                   in_fp32(a, find_block(a, now, 1, head), wide_values),
                   find_block(a, next, 0, head), find_block(a, next, 1, head)};
    int64_t count = std::min<int64_t>(BLOCK, length - at);
    for (int64_t r = row; r < row + num_rows; r++) {
      int64_t hidden = a.window ? a.prompt_lengths[r] + a.suffix_lengths[r] - a.window : 0;
      int64_t first = std::max<int64_t>(0, hidden - start - at);
      if (first >= count) continue;
      for (int64_t q = r * a.heads + head * group, end = q + group; q < end; q++)
        attend(a, a.query + q * a.head_dim, block, first, count, softmaxes[q], a.result + q * a.head_dim);
    }
  }
}

// The result must hold zeros.
extern "C" void paged_attention(ParallelFor parallel_for, const Attention* arguments) {
  const Attention& a = *arguments;
  std::vector<Softmax> softmaxes(a.rows * a.heads);
  // Tasks go by head and then by row, which shares long and short rows evenly among the threads.
  parallel(parallel_for, a.num_kv_heads * a.rows, [&](int64_t task) {
    int64_t head = task / a.rows, row = task % a.rows;
    if (a.num_sharing[row])
      attend_part(a, softmaxes.data(), row, a.num_sharing[row], head,
                  a.prompt_blocks + row * a.prompt_width, 0, a.prompt_lengths[row]);
  });
  parallel(parallel_for, a.num_kv_heads * a.rows, [&](int64_t task) {
    int64_t head = task / a.rows, row = task % a.rows, group = a.heads / a.num_kv_heads;
    attend_part(a, softmaxes.data(), row, 1, head, a.suffix_blocks + row * a.suffix_width,
                a.prompt_lengths[row], a.suffix_lengths[row]);
    for (int64_t h = head * group; h < (head + 1) * group; h++) {
      Softmax softmax = softmaxes[row * a.heads + h];
      float total = softmax.total + (a.sinks ? std::exp(a.sinks[h] - softmax.highest) : 0);
      for (int64_t d = 0; d < a.head_dim; d++) a.result[(row * a.heads + h) * a.head_dim + d] /= total;
    }
  });
}
