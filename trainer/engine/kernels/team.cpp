// Runs a parallel region of a compiled step on the calling thread, with the bits of the whole team.
//
// On a busy machine, waking another thread takes longer than most regions do. So each member of the
// team becomes a coroutine, which gets the same share of every loop and yields at every barrier.
// A step is linked with --wrap, which sends its calls of OpenMP here.

#include "team.h"

#include <omp.h>
#include <ucontext.h>

#include <memory>
#include <vector>

bool train_alone = false;

namespace {

constexpr size_t STACK_BYTES = 8 << 20;  // as a thread has

struct Member {
  ucontext_t context;
  std::unique_ptr<char[]> stack{new char[STACK_BYTES]};
};

struct {
  void (*body)(void*);
  void* data;
  int size = 0;  // 0 outside a region, and in one that threads run
  int current;
  bool ended;
  ucontext_t caller;
  std::vector<Member> members;
} team;

void be_member() {
  team.body(team.data);
  team.ended = true;
}

}  // namespace

extern "C" {

void GOMP_parallel(void (*body)(void*), void* data, unsigned threads, unsigned flags);
void GOMP_barrier();
bool GOMP_single_start();

void __wrap_GOMP_parallel(void (*body)(void*), void* data, unsigned threads, unsigned flags) {
  if (!train_alone) return GOMP_parallel(body, data, threads, flags);
  team.body = body;
  team.data = data;
  team.size = threads ? threads : omp_get_max_threads();
  team.ended = false;
  team.members.resize(team.size);
  for (Member& member : team.members) {
    getcontext(&member.context);
    member.context.uc_stack = {member.stack.get(), 0, STACK_BYTES};
    member.context.uc_link = &team.caller;
    makecontext(&member.context, be_member, 0);
  }
  // All pass the same barriers, so all end in the same round.
  while (!team.ended)
    for (team.current = 0; team.current < team.size; team.current++)
      swapcontext(&team.caller, &team.members[team.current].context);
  team.size = 0;
}

void __wrap_GOMP_barrier() {
  if (!team.size) return GOMP_barrier();
  swapcontext(&team.members[team.current].context, &team.caller);
}

bool __wrap_GOMP_single_start() { return team.size ? team.current == 0 : GOMP_single_start(); }
int __wrap_omp_get_thread_num() { return team.size ? team.current : omp_get_thread_num(); }
int __wrap_omp_get_num_threads() { return team.size ? team.size : omp_get_num_threads(); }
}
