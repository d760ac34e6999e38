// How the threads of a compiled step are set up.

#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

// While it is set, the calling thread does the work of the whole team: see team.cpp.
extern bool train_alone;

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
