// The shared-keys schedule of the backward kernel, for a head size at which one warpgroup has too
// few registers for the dK and dV of 64 keys. Both consumers have the same 64 keys. Each takes half
// of the query rows of S and dP, and then half of the columns of dV, dK and dQ:
//
//   S, dP -> P, dS -> exchange through shared memory -> dV += P dO, dK += dS Q, dQ = dS K
//
// Each needs the other's P and dS at once, so they run in lockstep, with no ping-pong.
#pragma once

#include "cuda/sm90/backward/consumer.cuh"

namespace tw::sm90 {

template <class Config>
class SharedKeysConsumer {
 public:
  TW_DEVICE SharedKeysConsumer(const BackwardArguments& arguments, BackwardShared<Config>& shared,
                               int group)
      : group_(arguments, shared, group) {}

  TW_DEVICE void run() {
    group_.for_each_job([&](const Job& job, int tiles) TW_LAMBDA { main_loop(job, tiles); });
  }

 private:
  using Group = BackwardGroup<Config>;
  using Job = typename Config::Job;
  static_assert(Config::kKeyTile == kGroupRows);

  TW_DEVICE void main_loop(const Job& job, int tiles) {
    const Interval unmasked = group_.unmasked_rows(job);
    HeadTile tile = job.walk.first();
    group_.wait_for_keys_and_values();

    for (int left = tiles; left > 0; --left, tile = job.walk.after(tile)) {
      group_.wait_for_rows();
      score_gemms(job, tile, unmasked);
      if (left == 1) group_.release_values();
      gradient_gemms();
    }
    group_.release_keys();
  }

  TW_DEVICE void score_gemms(const Job& job, HeadTile tile, Interval unmasked) {
    typename Group::Scores scores;
    typename Group::Scores gradients;
    const auto terms = group_.issue_s_and_dp(scores, gradients);
    group_.differentiate(scores, gradients, terms, job, tile, unmasked);
  }

  TW_DEVICE void gradient_gemms() {
    typename Group::Dq dq;
    const auto slots = group_.advance();
    group_.wait_for_exchange();
    group_.issue_dkdv(slots);
    group_.issue_dq(dq);
    group_.template collect_dkdv<1>(slots);
    group_.template collect_dq<0>(dq);
  }

  Group group_;
};

}  // namespace tw::sm90
