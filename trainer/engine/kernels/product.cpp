// One kernel for matrix products, batches of them, and convolutions with their gradients:
//
//     out[batch, row, column] = sum over inner of a[batch, row, inner] * b[batch, inner, column]
//
// Each of the four indices is a number of several digits, and each digit has a stride in every
// tensor. So transposes, attention heads and sliding windows all need no copy.
//
// One thread adds up each output, in an order that depends on the length of `inner` alone.

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <optional>
#include <type_traits>
#include <utility>
#include <vector>

#ifdef __AVX512F__
#include <immintrin.h>
#endif

#include "team.h"

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

namespace {

// A tile of TILE_ROWS x VECTORS vectors of the output stays in registers.
#if defined(__AVX512F__)
constexpr int LANES = 16, VECTORS = 4;
#elif defined(__AVX__)
constexpr int LANES = 8, VECTORS = 2;
#elif defined(__aarch64__)
constexpr int LANES = 4, VECTORS = 4;
#else
constexpr int LANES = 4, VECTORS = 2;
#endif
constexpr int TILE_ROWS = 6;
constexpr int PANEL = LANES * VECTORS;

// A packed block of `b`, BLOCK_DEPTH x BLOCK_WIDTH words, stays in the second-level cache.
constexpr int BLOCK_WIDTH = 256;
constexpr int BLOCK_DEPTH = 256;
// Packed rows of `a` come in groups that are whole tiles and whole vectors.
constexpr int GROUP = 48;
constexpr int64_t LEAST_WORK_PER_THREAD = 1 << 19;
// Some milliseconds, which is how long a thread may wait for its turn on a busy core.
constexpr int64_t LEAST_WORK_ON_BUSY_CORES = 1 << 29;

using Floats = float __attribute__((vector_size(4 * LANES)));
using Words = uint32_t __attribute__((vector_size(4 * LANES)));
using Halves = uint16_t __attribute__((vector_size(2 * LANES)));

template <class T>
INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

INLINE Words widen(const uint16_t* from) {
#ifdef __AVX512F__
  return (Words)_mm512_cvtepu16_epi32(load<__m256i>(from));
#else
  return __builtin_convertvector(load<Halves>(from), Words);
#endif
}

// The formats. The arithmetic works on words of 32 bits, each of which holds STEP numbers.

struct Float32 {
  using Number = uint32_t;
  static constexpr int STEP = 1;
  static INLINE Words words(const Number* from) { return load<Words>(from); }
  static INLINE Floats add_product(Floats sum, const void* a, Words b) {
    return sum + load<float>(a) * (Floats)b;
  }
};

// SSE4A marks AMD's processors. On Intel's, this instruction has half the rate of float32.
#if defined(__AVX512BF16__) && defined(__SSE4A__)
struct Bfloat16 {
  using Number = uint16_t;
  static constexpr int STEP = 2;
  static INLINE Words words(const Number* from) { return load<Words>(from); }
  static INLINE Floats add_product(Floats sum, const void* a, Words b) {
    return _mm512_dpbf16_ps(sum, (__m512bh)_mm512_set1_epi32(load<int>(a)), (__m512bh)b);
  }
};
using Bfloat16Arithmetic = Bfloat16;
#else
// With no faster instruction, a number becomes a float as it is packed.
struct Bfloat16 {
  using Number = uint16_t;
  static constexpr int STEP = 1;
  static INLINE Words words(const Number* from) { return widen(from) << 16; }
};
using Bfloat16Arithmetic = Float32;
#endif

enum Tensor { A, B, OUT };

struct Digit {
  int64_t size, stride[3];
};

struct Index {
  const Digit* digits;  // the fastest first
  int64_t length;

  int64_t size() const {
    int64_t size = 1;
    for (int at = 0; at < length; at++) size *= digits[at].size;
    return size;
  }

  int64_t offset(Tensor tensor, int64_t value) const {
    int64_t offset = 0;
    for (int at = 0; value; value /= digits[at++].size)
      offset += value % digits[at].size * digits[at].stride[tensor];
    return offset;
  }

  __attribute__((noinline)) void offsets(Tensor tensor, int64_t first, int count,
                                         int64_t* to) const {
    const int64_t size = digits[0].size, stride = digits[0].stride[tensor];
    for (int done = 0; done < count;) {
      const int64_t start = offset(tensor, first + done);
      const int run = std::min<int64_t>(count - done, size - (first + done) % size);
      for (int at = 0; at < run; at++) to[done + at] = start + at * stride;
      done += run;
    }
  }
};

INLINE bool adjacent(const int64_t* offsets, int count) {
  int64_t gaps = 0;
  for (int at = 1; at < count; at++) gaps |= offsets[at] - offsets[0] - at;
  return !gaps;
}

// Swaps bit BIT of the row's number with that of the lane's.
template <int BIT, size_t... LANE>
INLINE void exchange(Words& low, Words& high, std::index_sequence<LANE...>) {
#ifdef __clang__
#define SHUFFLE(...) __builtin_shufflevector(low, high, __VA_ARGS__)
#else
#define SHUFFLE(...) __builtin_shuffle(low, high, Words{__VA_ARGS__})
#endif
  const Words new_low = SHUFFLE((LANE & BIT ? LANES + LANE - BIT : LANE)...);
  high = SHUFFLE((LANE & BIT ? LANES + LANE : LANE + BIT)...);
  low = new_low;
}

template <int BIT = 1>
INLINE void transpose(Words* rows) {
  UNROLL for (int row = 0; row < LANES; row++) {
    if (!(row & BIT)) exchange<BIT>(rows[row], rows[row + BIT], std::make_index_sequence<LANES>());
  }
  if constexpr (2 * BIT < LANES) transpose<2 * BIT>(rows);
}

// Copies `depth` x `width` numbers into panels with rows of PITCH words, filled up with zeros.
template <class Format, int PITCH>
__attribute__((noinline)) void pack(const typename Format::Number* from, const int64_t* inner,
                                    int depth, const int64_t* outer, int width, uint32_t* to) {
  constexpr int STEP = Format::STEP, SPAN = LANES * STEP;
  constexpr int SHIFT = sizeof *from * STEP == 4 ? 0 : 16;
  const int panel = (depth + STEP - 1) / STEP * PITCH;
  for (int start = 0; start < depth; start += SPAN) {
    const int deep = std::min(SPAN, depth - start);
    const int64_t* down = inner + start;
    const bool along_inner = deep == SPAN && adjacent(down, SPAN);
    for (int first = 0; first < width; first += LANES) {
      const int wide = std::min(LANES, width - first);
      const int64_t* across = outer + first;
      uint32_t* square = to + first / PITCH * panel + start / STEP * PITCH + first % PITCH;
      if (wide == LANES && adjacent(across, LANES)) {
        const auto* base = from + across[0];
        if (start + 2 * SPAN <= depth)
          for (int at = SPAN; at < 2 * SPAN; at++) __builtin_prefetch(base + down[at]);
        for (int at = 0; at < deep; at += STEP, square += PITCH) {
          if constexpr (STEP == 1)
            store(square, Format::words(base + down[at]));
          else if (at + 1 < deep)
            store(square, widen(base + down[at]) | widen(base + down[at + 1]) << 16);
          else
            store(square, widen(base + down[at]));
        }
      } else if (along_inner) {
        Words rows[LANES];
        UNROLL for (int at = 0; at < LANES; at++) {
          rows[at] = at < wide ? Format::words(from + across[at] + down[0]) : Words{};
        }
        transpose(rows);
        UNROLL for (int at = 0; at < LANES; at++) store(square + at * PITCH, rows[at]);
      } else {
        for (int at = 0; at < deep; at += STEP, square += PITCH) {
          store(square, Words{});
          for (int lane = 0; lane < wide; lane++) {
            square[lane] = uint32_t(from[across[lane] + down[at]]) << SHIFT;
            if (STEP == 2 && at + 1 < deep)
              square[lane] |= uint32_t(from[across[lane] + down[at + 1]]) << 16;
          }
        }
      }
    }
  }
}

// Some rows of `a`, and a packed panel of `b`.
struct Strip {
  const char* a;
  const int64_t *a_rows, *a_inner;  // in bytes
  const uint32_t* b;
  float* out;
  const int64_t* out_rows;
  int rows, depth, width;
  bool adds;
};

__attribute__((noinline)) void store_part(const Strip& strip, int first, int rows,
                                          const float* sums, int pitch) {
  for (int row = 0; row < rows; row++, sums += pitch) {
    float* out = strip.out + strip.out_rows[first + row];
    if (strip.adds)
      for (int at = 0; at < strip.width; at++) out[at] += sums[at];
    else
      std::memcpy(out, sums, strip.width * sizeof *out);
  }
}

template <class Arithmetic, int ROWS, int WIDE>
__attribute__((noinline)) void tile(const Strip& strip, int first) {
  const int rows = std::min(ROWS, strip.rows - first);
  const char* a[ROWS];
  Floats sums[ROWS][WIDE];
  UNROLL for (int row = 0; row < ROWS; row++) {
    const int real = first + std::min(row, rows - 1);
    a[row] = strip.a + strip.a_rows[real];
    UNROLL for (int at = 0; at < WIDE; at++) {
      sums[row][at] = Floats{};
      __builtin_prefetch(strip.out + strip.out_rows[real] + at * LANES, 1);
    }
  }
  const uint32_t* b = strip.b;
  const int64_t *inner = strip.a_inner, *end = inner + strip.depth;
  do {
    UNROLL for (int row = 0; row < ROWS; row++) {
      UNROLL for (int at = 0; at < WIDE; at++) {
        const Words column = load<Words>(b + at * LANES);
        sums[row][at] = Arithmetic::add_product(sums[row][at], a[row] + *inner, column);
      }
    }
    b += PANEL;
  } while (++inner != end);

  const bool adds = strip.adds;
  const int width = strip.width;
  if (rows == ROWS && width == WIDE * LANES) {
    UNROLL for (int row = 0; row < ROWS; row++) {
      float* out = strip.out + strip.out_rows[first + row];
      UNROLL for (int at = 0; at < WIDE; at++, out += LANES) {
        store(out, adds ? load<Floats>(out) + sums[row][at] : sums[row][at]);
      }
    }
    return;
  }
  float whole[ROWS][WIDE * LANES];
  UNROLL for (int row = 0; row < ROWS; row++) {
    UNROLL for (int at = 0; at < WIDE; at++) store(whole[row] + at * LANES, sums[row][at]);
  }
  store_part(strip, first, rows, whole[0], WIDE * LANES);
}

template <class Arithmetic, int WIDE = VECTORS>
void multiply(const Strip& strip) {
  if constexpr (WIDE > 1) {
    if (strip.width <= (WIDE - 1) * LANES) return multiply<Arithmetic, WIDE - 1>(strip);
  }
  // A narrow tile needs more rows to keep the multipliers busy.
  constexpr int ROWS = 2 * WIDE <= VECTORS ? 8 : TILE_ROWS, FEW = ROWS / 2;
  int first = 0;
  for (; strip.rows - first > FEW; first += ROWS) tile<Arithmetic, ROWS, WIDE>(strip, first);
  if (first < strip.rows) tile<Arithmetic, FEW, WIDE>(strip, first);
}

struct Product {
  Index batch, row, inner, column;
  const void *a, *b;
  float* out;
};

struct Range {
  int64_t first, end;
};

// The size of as few pieces as can be, all about equal, and a multiple of `unit`.
int64_t even_piece(int64_t total, int64_t most, int64_t unit) {
  const int64_t pieces = (total + most - 1) / most;
  return ((total + pieces - 1) / pieces + unit - 1) / unit * unit;
}

uint32_t* scratch() {
  struct alignas(64) Line {
    uint32_t words[16];
  };
  thread_local std::vector<Line> lines(BLOCK_DEPTH * (BLOCK_WIDTH + GROUP) / 16);
  return lines.data()->words;
}

template <class Format, class Arithmetic>
void multiply_part(const Product& product, int64_t batch, Range rows, Range columns) {
  using Number = typename Format::Number;
  constexpr int STEP = Format::STEP;
  const auto* a = (const Number*)product.a + product.batch.offset(A, batch);
  const auto* b = (const Number*)product.b + product.batch.offset(B, batch);
  float* out = product.out + product.batch.offset(OUT, batch);
  uint32_t *packed_b = scratch(), *packed_a = packed_b + BLOCK_DEPTH * BLOCK_WIDTH;

  const Digit& fastest = product.inner.digits[0];
  const bool in_words = STEP == 1 || (fastest.stride[A] == 1 && fastest.size % STEP == 0);
  // Read across its lines, `a` would crowd a few sets of the cache, once for every panel.
  const int fewest_panels = fastest.stride[A] % 256 ? 16 : 4;
  const bool scattered = product.row.digits[0].stride[A] == 1 && fastest.stride[A] != 1 &&
                         columns.end - columns.first >= fewest_panels * PANEL;
  const bool packs_a = !std::is_same_v<Format, Arithmetic> || !in_words || scattered;

  const int64_t inner = product.inner.size();
  const int block_depth = even_piece(inner, BLOCK_DEPTH * STEP, LANES * STEP);
  const int block_width = even_piece(columns.end - columns.first, BLOCK_WIDTH, PANEL);
  // So many columns are packed at once, to read `b` along its lines.
  const int sweep = product.column.digits[0].stride[B] == 1 ? block_width : PANEL;
  int64_t a_rows[GROUP], out_rows[GROUP], b_columns[BLOCK_WIDTH];
  int64_t a_inner[BLOCK_DEPTH * STEP], b_inner[BLOCK_DEPTH * STEP];

  for (int64_t start = 0; start < inner; start += block_depth) {
    const int depth = std::min<int64_t>(block_depth, inner - start);
    const int words = (depth + STEP - 1) / STEP;
    product.inner.offsets(A, start, depth, a_inner);
    product.inner.offsets(B, start, depth, b_inner);
    int64_t steps[BLOCK_DEPTH];
    for (int at = 0; at < words; at++)
      steps[at] = packs_a ? at * GROUP * 4 : a_inner[at * STEP] * sizeof(Number);

    for (int64_t left = columns.first; left < columns.end; left += block_width) {
      const int width = std::min<int64_t>(block_width, columns.end - left);
      product.column.offsets(B, left, width, b_columns);
      for (int at = 0; at < width; at += sweep) {
        const int some = std::min(sweep, width - at);
        pack<Format, PANEL>(b, b_inner, depth, b_columns + at, some, packed_b + at * words);
      }

      for (int64_t row = rows.first; row < rows.end; row += GROUP) {
        const int height = std::min<int64_t>(GROUP, rows.end - row);
        product.row.offsets(A, row, height, a_rows);
        product.row.offsets(OUT, row, height, out_rows);
        if (packs_a) pack<Format, GROUP>(a, a_inner, depth, a_rows, height, packed_a);
        for (int at = 0; at < height; at++) a_rows[at] = packs_a ? at * 4 : a_rows[at] * sizeof *a;
        const char* base = packs_a ? (const char*)packed_a : (const char*)a;

        // A few rows stay in the first-level cache, while all panels pass them.
        const int few = width > PANEL ? TILE_ROWS : GROUP;
        for (int top = 0; top < height; top += few) {
          for (int at = 0; at < width; at += PANEL)
            multiply<Arithmetic>({base, a_rows + top, steps, packed_b + at * words, out + left + at,
                                  out_rows + top, std::min(few, height - top), words,
                                  std::min(PANEL, width - at), start > 0});
        }
      }
    }
  }
}

Range share(int64_t total, int64_t unit, int64_t part, int64_t parts) {
  const int64_t units = (total + unit - 1) / unit;
  return {units * part / parts * unit, std::min(total, units * (part + 1) / parts * unit)};
}

}  // namespace

// `plan` holds whether the inputs are bfloat16, the most threads, the number of digits in each of
// the four indices, and then those digits. `out` is float32, and its columns are adjacent.
extern "C" void train_product(const int64_t* plan, const void* a, const void* b, void* out) {
  Product product{{}, {}, {}, {}, a, b, (float*)out};
  const int64_t* lengths = plan + 2;
  const auto* digits = (const Digit*)(lengths + 4);
  for (Index* index : {&product.batch, &product.row, &product.inner, &product.column}) {
    *index = {digits, *lengths++};
    digits += index->length;
  }
  const auto run = plan[0] ? multiply_part<Bfloat16, Bfloat16Arithmetic>
                           : multiply_part<Float32, Float32>;
  const int64_t batches = product.batch.size();
  const int64_t rows = product.row.size(), columns = product.column.size();
  const int64_t work = batches * rows * columns * product.inner.size();
  const int64_t threads = std::min(plan[1], work / LEAST_WORK_PER_THREAD);
  if (threads < 2 || (train_alone && work < LEAST_WORK_ON_BUSY_CORES)) {
    for (int64_t batch = 0; batch < batches; batch++) run(product, batch, {0, rows}, {0, columns});
    return;
  }

  // Of the grids with a part for each thread, the one whose largest part costs least.
  const int64_t parts = batches >= 4 * threads ? 1 : threads / std::gcd(threads, batches);
  int64_t across = 1, least = INT64_MAX;
  for (int64_t tried = 1; tried <= parts; tried++) {
    if (parts % tried) continue;
    const int64_t height = (rows * tried + parts - 1) / parts;
    const int64_t most = (columns + tried - 1) / tried;
    const int64_t width = std::min(columns, even_piece(columns, most, PANEL));
    const int64_t cost = (height + 16) * (width + 16);  // the 16s stand for packing
    if (cost < least) least = cost, across = tried;
  }
  // The team keeps its size, as OpenMP would otherwise end and start threads all the time.
#pragma omp parallel for schedule(static) num_threads(plan[1])
  for (int64_t task = 0; task < batches * parts; task++) {
    std::optional<FlushToZero> flushing;
    if (train_alone) flushing.emplace(1);  // the step has set only its own thread
    const int64_t part = task % parts;
    const Range some_rows = share(rows, 16, part / across, parts / across);
    const Range some_columns = share(columns, PANEL, part % across, across);
    if (some_rows.first < some_rows.end && some_columns.first < some_columns.end)
      run(product, task / parts, some_rows, some_columns);
  }
}
