// Calls a compiled step over and over, with no Python in between.

#include <chrono>
#include <cstdint>

#include "team.h"

struct Program {
  const char* (*step)(void* const* tensors, int64_t count);
  void* const* tensors;
  int64_t tensor_count, threads, calls_torch;
  const float* halt;
  const char* failure;
};

// Runs the step from once to `most` times: until `seconds` have passed, `*halt` is not zero, or it
// fails. Returns how often it succeeded.
extern "C" int64_t train_repeat(Program* program, int64_t most, double seconds, bool alone) {
  using Clock = std::chrono::steady_clock;
  const auto deadline = Clock::now() + std::chrono::duration<double>(seconds);
  // torch's kernels use the other threads in any case.
  const FlushToZero flushing(alone && !program->calls_torch ? 1 : program->threads);
  train_alone = alone;
  int64_t done = 0;
  do {
    program->failure = program->step(program->tensors, program->tensor_count);
  } while (!program->failure && ++done < most && *program->halt == 0 && Clock::now() < deadline);
  train_alone = false;
  return done;
}
