// Calls a compiled step over and over, with no Python in between.

#include <chrono>
#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace {

// Numbers too small for an exponent count as zero meanwhile. Dead units leave many of them in the
// optimizer's slots, and some processors take a hundred times longer over each.
class FlushToZero {
 public:
  explicit FlushToZero(int threads) : threads_(threads), before_(mode()) { set(before_ | FLUSH); }
  ~FlushToZero() { set(before_); }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t FLUSH = 0x8040;
  static uint64_t mode() { return _mm_getcsr(); }
  static void set_here(uint64_t mode) { _mm_setcsr(mode); }
#elif defined(__aarch64__)
  static constexpr uint64_t FLUSH = 1 << 24;
  static uint64_t mode() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void set_here(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
  static constexpr uint64_t FLUSH = 0;
  static uint64_t mode() { return 0; }
  static void set_here(uint64_t) {}
#endif

  void set(uint64_t mode) const {
#pragma omp parallel num_threads(threads_) if (threads_ > 1)
    set_here(mode);
  }

  int threads_;
  uint64_t before_;
};

}  // namespace

struct Program {
  const char* (*step)(void* const* tensors, int64_t count);
  void* const* tensors;
  int64_t tensor_count, threads;
  const float* halt;
  const char* failure;
};

// Runs the step from once to `most` times: until `seconds` have passed, `*halt` is not zero, or it
// fails. Returns how often it succeeded.
extern "C" int64_t train_repeat(Program* program, int64_t most, double seconds) {
  using Clock = std::chrono::steady_clock;
  const auto deadline = Clock::now() + std::chrono::duration<double>(seconds);
  const FlushToZero flushing(program->threads);
  int64_t done = 0;
  do {
    program->failure = program->step(program->tensors, program->tensor_count);
  } while (!program->failure && ++done < most && *program->halt == 0 && Clock::now() < deadline);
  return done;
}
