// The ping-pong schedule of the backward kernel. Each consumer has 64 keys, and takes the tensor
// cores twice for each query tile i:
//
//   tensor cores   S = K Q(i), dP = V dO(i) |                      | dQ(i-1) = dS K, dV, dK |
//   other units                             | S -> P, dP -> dS(i)  |          stage dQ(i-1) |
//
// The other consumer's GEMMs fill the gaps. Taking dQ a tile late lets it run that far behind,
// which measured 8% faster.
#pragma once

#include "cuda/sm90/backward/consumer.cuh"

namespace tw::sm90 {

template <class Config>
class PingPongConsumer {
 public:
  TW_DEVICE PingPongConsumer(const BackwardArguments& arguments, BackwardShared<Config>& shared,
                             int group)
      : group_(arguments, shared, group), ping_pong_{group} {}

  TW_DEVICE void run() {
    ping_pong_.start();
    group_.for_each_job([&](const Job& job, int tiles) TW_LAMBDA { main_loop(job, tiles); });
  }

 private:
  using Group = BackwardGroup<Config>;
  using Job = typename Config::Job;
  static constexpr bool kReadsAhead = Group::kReadsAhead;

  TW_DEVICE void main_loop(const Job& job, int tiles) {
    auto rows = group_.rows_of(job);
    group_.wait_for_keys_and_values();
    if constexpr (kReadsAhead) group_.wait_for_rows();

    for (int left = tiles; left > 0; --left) {
      if constexpr (!kReadsAhead) group_.wait_for_rows();
      score_gemms(job, rows);
      if constexpr (kReadsAhead) group_.advance_rows(rows);
      if (left == 1) group_.finish_scores();
      if (left < tiles) {
        gradient_gemms<true>(job, left - 1);
      } else {
        gradient_gemms<false>(job, left - 1);
      }
      if constexpr (!kReadsAhead) group_.advance_rows(rows);
    }
    group_.last_dq(job);
    group_.release_keys();
  }

  TW_DEVICE void score_gemms(const Job& job, RowCursor<Config>& rows) {
    typename Group::Scores scores;
    typename Group::Scores gradients;
    ping_pong_.wait();
    const auto terms = group_.issue_s_and_dp(scores, gradients, rows);
    ping_pong_.pass();
    group_.differentiate(scores, gradients, terms, job, rows);
  }

  // This tile's dK and dV, and the previous tile's dQ. Passing the ping-pong barrier shows that the
  // other consumer has stored its dS of that tile, so dQ needs no other wait.
  template <bool kHasPrevious>
  TW_DEVICE void gradient_gemms(const Job& job, int tiles_to_come) {
    typename Group::Dq dq;
    const auto slots = group_.advance();
    ping_pong_.wait();
    if constexpr (kHasPrevious) group_.issue_dq(dq);
    group_.issue_dkdv(slots);
    ping_pong_.pass();
    if constexpr (kHasPrevious) group_.template collect_dq<1>(dq, job);
    if (kReadsAhead && tiles_to_come > 0) group_.wait_for_rows();
    group_.template collect_dkdv<0>();
  }

  Group group_;
  const PingPong<kBackwardConsumers> ping_pong_;
};

}  // namespace tw::sm90
