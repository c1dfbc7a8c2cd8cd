// Attention within a tree of sequences, and its gradient. model/tree.py describes the tree.
//
// A tile is PANEL neighbouring queries of one head, one in each lane, with only the keys that they
// need. A softmax then never sums across lanes, and all the rest is `multiply`.

#include "common.h"

// c = a @ b, for a with any strides and rows in fours, and b and c with whole panels of columns.
static void multiply(const float* a, int64_t row_stride, int64_t step, const float* b, float* c,
                     int64_t rows, int64_t inner, int64_t columns) {
  for (int64_t row = 0; row < rows; row += 4)
    for (int64_t column = 0; column < columns; column += PANEL) {
      Vector sums[4][2] = {};
      for (int64_t k = 0; k < inner; k++)
        for (int r = 0; r < 4; r++)
          for (int v = 0; v < 2; v++)
            sums[r][v] +=
                a[(row + r) * row_stride + k * step] * ((const Vector*)(b + k * columns + column))[v];
      for (int r = 0; r < 4; r++)
        for (int v = 0; v < 2; v++) ((Vector*)(c + (row + r) * columns + column))[v] = sums[r][v];
    }
}

struct Tree {
  const float *query, *key, *value;  // [tokens, heads or KV heads, head_dim]
  const int32_t *positions, *ends;
  float *result, *logsumexp;
  const float* d_result;
  float *d_query, *d_key, *d_value;  // The last two are [parts, tokens, heads, head_dim], and hold zeros.
  int64_t tokens, heads, num_kv_heads, head_dim, window, parts;
  float scale;
};

struct Tile {
  const Tree& t;
  int64_t head, start, count;
  int64_t width = (t.head_dim + PANEL - 1) / PANEL * PANEL;  // A head's size, padded with zeros.
  int64_t rows = 0;                                      // The keys, padded to a multiple of four.
  std::vector<int64_t> needed;
  Buffer keys, values, query_rows, query_columns, weights, result_columns;

  Tile(const Tree& t, int64_t head) : t(t), head(head) {}
  int64_t place(int64_t lane) const { return ((start + lane) * t.heads + head) * t.head_dim; }

  // The tile's part of a [tokens, heads, head_dim] tensor, as [PANEL, width] and as [width, PANEL].
  void read(const float* from, float factor, Buffer& by_row, Buffer& by_column) const {
    by_row.reserve(PANEL * width), by_column.reserve(PANEL * width);
    std::fill_n(by_row.data, PANEL * width, 0.f);
    for (int64_t lane = 0; lane < count; lane++)
      for (int64_t d = 0; d < t.head_dim; d++) by_row.data[lane * width + d] = factor * from[place(lane) + d];
    for (int64_t d = 0; d < width; d++)
      for (int64_t lane = 0; lane < PANEL; lane++)
        by_column.data[d * PANEL + lane] = by_row.data[lane * width + d];
  }

  void write(const Buffer& by_column, const float* factors, float* to) const {
    for (int64_t lane = 0; lane < count; lane++)
      for (int64_t d = 0; d < t.head_dim; d++)
        to[place(lane) + d] = factors[lane] * by_column.data[d * PANEL + lane];
  }

  void gather(const float* from, Buffer& to) const {
    int64_t kv_head = head / (t.heads / t.num_kv_heads);
    to.reserve(rows * width);
    std::fill(to.data + needed.size() * width, to.data + rows * width, 0.f);
    for (size_t n = 0; n < needed.size(); n++)
      std::copy_n(from + (needed[n] * t.num_kv_heads + kv_head) * t.head_dim, t.head_dim, to.data + n * width);
  }

  // Moves to the queries from `first` on. `weights` then has their logits, [rows, PANEL].
  void score(int64_t first) {
    start = first, count = std::min<int64_t>(PANEL, t.tokens - start);
    int32_t lowest = *std::min_element(t.positions + start, t.positions + start + count);
    needed.clear();
    for (int64_t j = 0; j < start + count; j++)
      if (t.ends[j] > start && (!t.window || lowest - t.positions[j] < t.window)) needed.push_back(j);
    rows = (needed.size() + 3) / 4 * 4;
    gather(t.key, keys), gather(t.value, values);
    read(t.query, t.scale, query_rows, query_columns);
    weights.reserve(rows * PANEL), result_columns.reserve(width * PANEL);
    multiply(keys.data, width, 1, query_columns.data, weights.data, rows, t.head_dim, PANEL);
    std::fill(weights.data + needed.size() * PANEL, weights.data + rows * PANEL, HIDDEN);
    for (size_t n = 0; n < needed.size(); n++) {
      int64_t j = needed[n];
      if (j < start && t.ends[j] >= start + count && !t.window) continue;
      for (int64_t i = start; i < start + count; i++)
        if (i < j || i >= t.ends[j] || (t.window && t.positions[i] - t.positions[j] >= t.window))
          weights.data[n * PANEL + i - start] = HIDDEN;
    }
  }
};

// Each head's tiles are dealt in turn to `parts` tasks.
extern "C" void tree_attention(ParallelFor parallel_for, const Tree* arguments) {
  const Tree& t = *arguments;
  parallel(parallel_for, t.parts * t.heads, [&](int64_t task) {
    Tile tile(t, task % t.heads);
    for (int64_t first = task / t.heads * PANEL; first < t.tokens; first += t.parts * PANEL) {
      tile.score(first);
      float shares[PANEL];
      for (int v = 0; v < 2; v++) {
        Vector *logits = tile.weights.vectors() + v, highest = logits[0], total = {};
        for (int64_t n = 0; n < tile.rows; n++) highest = logits[2 * n] > highest ? logits[2 * n] : highest;
        for (int64_t n = 0; n < tile.rows; n++) total += logits[2 * n] = exp_of(logits[2 * n] - highest);
        for (int64_t l = 0, lane = v * LANES; l < LANES && lane < tile.count; l++, lane++) {
          shares[lane] = 1 / total[l];
          t.logsumexp[tile.place(lane) / t.head_dim] = highest[l] + std::log(total[l]);
        }
      }
      multiply(tile.values.data, 1, tile.width, tile.weights.data, tile.result_columns.data,
               tile.width, tile.rows, PANEL);
      tile.write(tile.result_columns, shares, t.result);
    }
  });
}

// With weights p, a logit's gradient is p (d_result . value - d_result . result).
extern "C" void tree_attention_backward(ParallelFor parallel_for, const Tree* arguments) {
  const Tree& t = *arguments;
  parallel(parallel_for, t.parts * t.heads, [&](int64_t task) {
    int64_t part = task / t.heads;
    Tile tile(t, task % t.heads);
    Buffer d_rows, d_columns, d_logits, by_key;
    auto add_by_key = [&](const Buffer& weights, const Buffer& by_row, float* to) {
      by_key.reserve(tile.rows * tile.width);
      multiply(weights.data, PANEL, 1, by_row.data, by_key.data, tile.rows, tile.count, tile.width);
      for (size_t n = 0; n < tile.needed.size(); n++) {
        float* sum = to + ((part * t.tokens + tile.needed[n]) * t.heads + tile.head) * t.head_dim;
        for (int64_t d = 0; d < t.head_dim; d++) sum[d] += by_key.data[n * tile.width + d];
      }
    };
    for (int64_t first = part * PANEL; first < t.tokens; first += t.parts * PANEL) {
      tile.score(first);
      tile.read(t.d_result, 1, d_rows, d_columns);
      float logsumexps[PANEL] = {}, means[PANEL] = {}, scales[PANEL];
      for (int64_t lane = 0; lane < tile.count; lane++)
        logsumexps[lane] = t.logsumexp[tile.place(lane) / t.head_dim], scales[lane] = t.scale;
      for (int64_t d = 0; d < t.head_dim; d++)
        for (int64_t lane = 0; lane < tile.count; lane++)
          means[lane] += d_columns.data[d * PANEL + lane] * t.result[tile.place(lane) + d];
      d_logits.reserve(tile.rows * PANEL);
      multiply(tile.values.data, tile.width, 1, d_columns.data, d_logits.data, tile.rows, t.head_dim, PANEL);
      Vector *weights = tile.weights.vectors(), *gradients = d_logits.vectors();
      for (int64_t n = 0; n < 2 * tile.rows; n++) {
        weights[n] = exp_of(weights[n] - ((Vector*)logsumexps)[n % 2]);
        gradients[n] = weights[n] * (gradients[n] - ((Vector*)means)[n % 2]);
      }
      multiply(tile.keys.data, 1, tile.width, d_logits.data, tile.result_columns.data, tile.width,
               tile.rows, PANEL);
      tile.write(tile.result_columns, scales, t.d_query);
      add_by_key(tile.weights, d_rows, t.d_value);
      add_by_key(d_logits, tile.query_rows, t.d_key);
    }
  });
}
