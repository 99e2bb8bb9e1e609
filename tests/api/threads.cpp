// Threads: the caller's, and the library's own.

#include <atomic>
#include <thread>

#include "api/call.hpp"
#include "catch.hpp"
#include "support/oracle.hpp"

TEST_CASE("The thread count does not change a bit") {
  const support::Case spec{
      .type = TW_FLOAT32, .queries = 700, .heads = 2, .head_size = 40, .left = 333};
  std::vector<support::Attention> results;
  for (const int threads : {1, 2, 0, 1000}) {
    const tilewise::Context context(tilewise::cpu(), threads);
    context.prepare();
    support::Attention& attention = results.emplace_back(spec);
    attention.upload(context, tilewise::cpu(), "auto");
    attention.enqueue();
    attention.download();
    CHECK(attention.out.same_bytes(results.front().out));
  }
  CHECK(check_accuracy(results.front()).violation.empty());
}

TEST_CASE("Threads share a context, and each has its own last error") {
  const tilewise::Context shared;
  std::atomic<int> failures = 0;
  std::vector<std::thread> threads;
  threads.reserve(4);
  for (int id = 1; id <= 4; ++id) {
    threads.emplace_back([&, id] {
      for (int repeat = 0; repeat < 20; ++repeat) {
        Call call;
        call.context = shared;
        call.args.window_left = id;
        failures += call.run() != TW_INVALID_ARGUMENT;
        call.args.window_left = 0;
        failures += call.run() != TW_OK || !call.out_is_right();
        failures +=
            !std::string(tw_last_error()).starts_with("window_left is " + std::to_string(id));
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  CHECK(failures == 0);
}

TEST_CASE("should_stop is called on the calling thread, and ends the call") {
  struct Polls {
    std::thread::id caller = std::this_thread::get_id();
    std::atomic<int> on_caller = 0;
    std::atomic<int> elsewhere = 0;
  } polls;
  const tilewise::Context context(tw_context_options{
      .size = sizeof(tw_context_options),
      .threads = GENERATE(1, 2),
      .should_stop = [](void* data) -> std::int32_t {
        Polls& seen = *static_cast<Polls*>(data);
        ++(std::this_thread::get_id() == seen.caller ? seen.on_caller : seen.elsewhere);
        return 1;
      },
      .should_stop_data = &polls});

  // Every key is the same row, so 2^28 of them cost no memory, and would take hours.
  Call call;
  call.context = context;
  std::vector<float> out(std::size_t{4096} * 8);
  call.args.q = call.floats({1, 4096, 1, 8});
  call.args.k = call.floats({1, 1 << 28, 1, 8});
  call.args.q.strides[1] = call.args.k.strides[1] = 0;
  call.args.v = call.args.k;
  call.args.out = tilewise::Tensor(out.data(), {1, 4096, 1, 8});
  call.args.lse = {};
  CHECK(call.run() == TW_INTERRUPTED);
  CHECK(polls.on_caller > 0);
  CHECK(polls.elsewhere == 0);

  Call next;
  next.context = context;
  CHECK(next.run() == TW_OK);
  CHECK(next.out_is_right());
}
