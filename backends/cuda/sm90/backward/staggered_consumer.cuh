// The staggered schedule of the backward kernel. Each consumer has 64 keys, and takes the tensor
// cores once for each query tile i, from its gradient GEMMs through the next tile's scores:
//
//   consumer 1   dQ(i-1), dV(i), dK(i), S(i+1), dP(i+1) | S -> P, dP -> dS
//   consumer 2   S -> P, dP -> dS                       | dQ(i-1), dV(i), dK(i), S(i+1), dP(i+1)
//
// So all five GEMMs of one consumer hide the other's P and dS. The two are half a tile apart, which
// takes a fourth stage of Q and dO. (Issuing S before dK has ended would close a gap in each turn.
// But dK must then read dS from shared memory, for want of registers, and that costs as much.)
#pragma once

#include "cuda/sm90/backward/consumer.cuh"

namespace tw::sm90 {

template <class Config>
class StaggeredConsumer {
 public:
  TW_DEVICE StaggeredConsumer(const BackwardArguments& arguments, BackwardShared<Config>& shared,
                              int group)
      : group_(arguments, shared, group), ping_pong_{group} {}

  TW_DEVICE void run() {
    ping_pong_.start();
    group_.for_each_job([&](const Job& job, int tiles) TW_LAMBDA { main_loop(job, tiles); });
  }

 private:
  using Group = BackwardGroup<Config>;
  using Job = typename Config::Job;
  static_assert(Config::kStages >= 4);

  TW_DEVICE void main_loop(const Job& job, int tiles) {
    auto rows = group_.rows_of(job);
    group_.wait_for_keys_and_values();
    group_.wait_for_rows();

    ping_pong_.wait();
    for (int left = tiles; left > 0; --left) {
      score_gemms(job, rows);
      if (left == 1) group_.finish_scores();
      if (left < tiles) {
        gradient_gemms<true>(job, rows, left - 1);
      } else {
        gradient_gemms<false>(job, rows, left - 1);
      }
    }
    ping_pong_.pass();
    group_.last_dq(job);
    group_.release_keys();
  }

  TW_DEVICE void score_gemms(const Job& job, RowCursor<Config>& rows) {
    typename Group::Scores scores;
    typename Group::Scores gradients;
    const auto terms = group_.issue_s_and_dp(scores, gradients, rows);
    ping_pong_.pass();
    group_.differentiate(scores, gradients, terms, job, rows);
  }

  // This tile's dK and dV, and the previous tile's dQ. Passing the ping-pong barrier shows that the
  // other consumer has stored its dS of that tile, so dQ needs no other wait.
  template <bool kHasPrevious>
  TW_DEVICE void gradient_gemms(const Job& job, RowCursor<Config>& rows, int tiles_to_come) {
    typename Group::Dq dq;
    const auto slots = group_.advance();
    ping_pong_.wait();
    if constexpr (kHasPrevious) group_.issue_dq(dq);
    group_.issue_dkdv(slots);
    group_.advance_rows(rows);
    if (tiles_to_come > 0) group_.wait_for_rows();
    if constexpr (kHasPrevious) group_.template collect_dq<1>(dq, job);
    group_.template collect_dkdv<0>();
  }

  Group group_;
  const PingPong<kBackwardConsumers> ping_pong_;
};

}  // namespace tw::sm90
