// Turning a segmentation fault or a division by zero in checked code into an error with a line.
#pragma once
#include <ucontext.h>

#include <csignal>

#include "block.h"

namespace gradcheck {

// End the kernel or the host's call that is running.
[[noreturn]] inline void stop(const Event& event) {
  if (watcher().role == Role::kernel) Block::running->fail(event);
  raise(event);
}

[[noreturn]] inline void stop(Kind kind, Place place, const char* text = nullptr, Verb verb = Verb::load) {
  stop({.kind = kind, .touch = watcher().touch(verb, place), .text = text});
}

class Faults {
 public:
  // Python's faulthandler may have taken a signal since the last call, so this is called before all checked work.
  static void catch_signals() {
    for (int number : {SIGSEGV, SIGBUS, SIGFPE}) {
      struct sigaction ours = {}, theirs = {};
      ours.sa_sigaction = on_signal;
      ours.sa_flags = SA_SIGINFO | SA_NODEFER;  // the handler never returns
      sigaction(number, &ours, &theirs);
      if (theirs.sa_sigaction != on_signal) earlier_[number] = theirs;
    }
  }

  static inline Verb last_verb = Verb::load;  // of an access that belongs to no slot, for the wording alone

 private:
  // Extensions are compiled with -fnon-call-exceptions, so that an exception can start at any load or store.
  static void on_signal(int number, siginfo_t* info, void* context) {
    const auto& registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
    const Place place{reinterpret_cast<const char*>(registers[REG_RIP]), reinterpret_cast<void**>(registers[REG_RBP])};
    const bool is_sent = info->si_code <= 0;
    if (is_sent || !own_watcher || !images.is_checked(place.instruction)) {
      sigaction(number, &earlier_[number], nullptr);  // the instruction now faults again
      if (is_sent) std::raise(number);
      return;
    }
    if (number == SIGFPE) stop(Kind::trap, place, "divides an integer by 0");
    stop(Kind::unmapped, place, nullptr, last_verb);
  }

  static inline struct sigaction earlier_[NSIG];
};

}  // namespace gradcheck
