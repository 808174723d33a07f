#include "runtime/watchdog.h"

#include <poll.h>
#include <signal.h>

#include <utility>

namespace jra {
namespace {

constexpr int kPeriodMilliseconds = 50;
// A longer pause between two turns means that the process has not been running.
constexpr auto kLongestTurn = std::chrono::milliseconds(250);
constexpr auto kInterruptLasts = std::chrono::seconds(3);

std::atomic<uint32_t> interrupts = 0;
struct sigaction python_action;

void CountInterrupt(int signal) {
  ++interrupts;
  python_action.sa_handler(signal);
}

// Python runs its handlers between bytecodes, so never while its main thread waits for a kernel.
// Ours goes in front of its own. A handler that the user installs later replaces both.
void WatchInterrupts() {
  struct sigaction action;
  if (sigaction(SIGINT, nullptr, &action) != 0 || action.sa_flags & SA_SIGINFO) return;
  for (const auto handler : {SIG_DFL, SIG_IGN, &CountInterrupt}) {
    if (action.sa_handler == handler) return;
  }
  python_action = action;
  action.sa_handler = CountInterrupt;
  sigaction(SIGINT, &action, nullptr);
}

}  // namespace

Watchdog::Watchdog(std::vector<Lifeline> lifelines, bool watch_interrupts,
                   std::function<void(Observation)> observe) {
  if (watch_interrupts) WatchInterrupts();
  thread_ = std::thread(&Watchdog::Watch, this, std::move(lifelines), std::move(observe));
}

Watchdog::~Watchdog() {
  stopping_ = true;
  thread_.join();
}

void Watchdog::Watch(std::vector<Lifeline> lifelines,
                     const std::function<void(Observation)>& observe) {
  std::vector<pollfd> sockets;
  for (const Lifeline& lifeline : lifelines) sockets.push_back({lifeline.descriptor, POLLRDHUP, 0});
  uint64_t departed = 0, dead = 0;
  uint32_t seen_interrupts = interrupts;
  std::chrono::steady_clock::time_point interrupted_until;
  auto last_turn = std::chrono::steady_clock::now();
  while (!stopping_) {
    if (poll(sockets.data(), sockets.size(), kPeriodMilliseconds) > 0) {
      for (size_t i = 0; i < sockets.size(); ++i) {
        if (sockets[i].revents == 0) continue;
        departed |= lifelines[i].slots;
        // A process in shutdown() only stops writing. POLLHUP needs no asking.
        sockets[i].events = 0;
        if (sockets[i].revents == POLLRDHUP) continue;
        dead |= lifelines[i].slots;
        sockets[i].fd = -1;
      }
    }
    const auto now = std::chrono::steady_clock::now();
    if (const uint32_t count = interrupts; count != seen_interrupts) {
      seen_interrupts = count;
      interrupted_until = now + kInterruptLasts;
    }
    const auto turn = now - std::exchange(last_turn, now);
    observe({departed, dead, now<interrupted_until, turn> kLongestTurn ? turn : turn.zero()});
  }
}

}  // namespace jra
