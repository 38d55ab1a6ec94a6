// The threads of a block, as fibers.
//
// A warp runs as far as it can before the next one starts, in an order that changes from block to block, and shared
// memory starts full of NaNs. So a kernel that lacks a barrier gives wrong answers.
#pragma once
#include <setjmp.h>
#include <ucontext.h>

#include <cstdlib>
#include <cstring>

#include "entry.h"

namespace {

constexpr unsigned kWarp = 32, kMostThreads = 1024, kStack = 256 << 10;

enum State { kReady, kAtShuffle, kAtBarrier, kDone };

struct Fiber {
  jmp_buf place;
  bool exists;
  State state;
  uint64_t offered, received;
  int source;
} fibers[kMostThreads], *running;

jmp_buf scheduler;
const Entry *launched;
const uint64_t *arguments;

// swapcontext makes a system call each time, so it only starts a fiber.
void suspend(State state) {
  running->state = state;
  if (!_setjmp(running->place)) _longjmp(scheduler, 1);
}

void run_threads() {
  for (;;) {
    launched->run(arguments);
    suspend(kDone);
  }
}

void resume(unsigned thread) {
  running = &fibers[thread];
  launched->current->thread.x = thread;
  if (_setjmp(scheduler)) return;
  if (running->exists) _longjmp(running->place, 1);
  running->exists = true;
  ucontext_t start;
  getcontext(&start);
  start.uc_stack = {malloc(kStack), 0, kStack};
  makecontext(&start, run_threads, 0);
  setcontext(&start);
}

void synchronize() { suspend(kAtBarrier); }

uint64_t exchange(uint64_t bits, int source) {
  running->offered = bits;
  running->source = source;
  suspend(kAtShuffle);
  return running->received;
}

// Where the whole warp has stopped, or kReady if its threads have gone different ways.
// A shuffle does without the threads that have ended, unless it reads from one. Threads that only read from themselves,
// to keep step, also do without those at a barrier.
State run_warp(unsigned first, unsigned lanes, bool is_reversed) {
  Fiber *warp = &fibers[first];
  for (bool is_start = true;; is_start = false) {
    unsigned counts[kDone + 1] = {};
    for (unsigned turn = 0; turn < lanes; turn++) {
      unsigned lane = is_reversed ? lanes - 1 - turn : turn;
      if (is_start || warp[lane].state == kAtShuffle) resume(first + lane);
      counts[warp[lane].state]++;
    }
    if (!counts[kAtShuffle]) return counts[warp->state] == lanes ? warp->state : kReady;
    for (Fiber *fiber = warp; fiber < warp + lanes; fiber++) {
      if (fiber->state != kAtShuffle) continue;
      Fiber *source = &warp[fiber->source];
      if (source->state != kAtShuffle || (counts[kAtBarrier] && source != fiber)) return kReady;
      fiber->received = source->offered;
    }
  }
}

// False if only some threads came to a barrier or a shuffle, which would hang a GPU.
bool run_block(const Entry &entry, const uint64_t *words, unsigned block, unsigned threads) {
  launched = &entry, arguments = words;
  *entry.current = {{0}, {block}, synchronize, exchange};
  memset(entry.shared, 0xFF, entry.shared_end - entry.shared);
  bool is_reversed = block % 2;
  for (;;) {
    unsigned counts[kDone + 1] = {}, warps = (threads + kWarp - 1) / kWarp;
    for (unsigned warp = 0; warp < warps; warp++) {
      unsigned first = kWarp * (is_reversed ? warps - 1 - warp : warp);
      counts[run_warp(first, threads - first < kWarp ? threads - first : kWarp, is_reversed)]++;
    }
    if (counts[kDone] == warps) return true;
    if (counts[kAtBarrier] != warps) break;
  }
  for (Fiber &fiber : fibers) fiber.exists = false;
  return false;
}

}  // namespace
