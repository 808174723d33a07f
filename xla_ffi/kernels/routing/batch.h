// The tokens of one round of dispatch or combine.
#pragma once

#include "kernels/routing/waves.h"
#include "protocol/parcels.h"

namespace jra {

// The place of a choice whose expert lies on another rank.
inline constexpr uint32_t kElsewhere = 0xffffffff;

// A round has a note for each choice of its batch. Other notes come after those.
inline constexpr uint32_t kFirstOtherNote = kMaxChoices;

struct Batch {
  JRA_DEVICE Batch(const Schedule& schedule, uint32_t round) {
    const uint32_t number = schedule.parts.Into(round);
    part = round - number * schedule.parts.value;
    first_token = number * schedule.batch_tokens;
    tokens = Min(schedule.tokens - first_token, schedule.batch_tokens);
    first_choice = first_token * schedule.choices.value;
    choices = tokens * schedule.choices.value;
  }

  uint32_t part;
  uint32_t first_token;
  uint32_t tokens;
  uint32_t first_choice;
  uint32_t choices;
};

// Calls `visit` with the index in its batch of each choice that a token of that batch has made.
template <typename Visit>
JRA_DEVICE void ForEachChoice(const Schedule& schedule, uint32_t token, Visit visit) {
  const uint32_t first = token * schedule.choices.value, end = first + schedule.choices.value;
  JRA_NO_UNROLL
  for (uint32_t choice = first; choice < end; ++choice) visit(choice);
}

// Some of the choices that the lanes of a wave have looked at, in rising order.
class Found {
 public:
  JRA_DEVICE Found(uint32_t first, bool is_found)
      : first_(first), lanes_(platform::Ballot(is_found)) {}

  JRA_DEVICE bool empty() const { return lanes_ == 0; }

  JRA_DEVICE uint32_t Take() {
    const uint32_t lane = platform::LowestBit(lanes_);
    lanes_ &= lanes_ - 1;
    return first_ + lane;
  }

 private:
  uint32_t first_;
  decltype(platform::Ballot(true)) lanes_;
};

// For a whole wave. Calls `visit(found)` with the choices of tokens [first, end) whose places are
// among `rows`, a wave's width at a time.
template <typename Visit>
JRA_DEVICE void FindRows(const Schedule& schedule, const uint32_t* places, const Rows& rows,
                         uint32_t first, uint32_t end, Visit visit) {
  end *= schedule.choices.value;
  JRA_NO_UNROLL
  for (first *= schedule.choices.value; first < end; first += platform::kWaveSize) {
    const uint32_t choice = first + platform::Recompute(Lane());
    const Found found(first, (places[Min(choice, end - 1)] < rows.count) & (choice < end));
    if (!found.empty()) visit(found);
  }
}

}  // namespace jra
