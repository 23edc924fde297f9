// The kernels' threads. The times here are made up, so no test depends on a clock.
#include "ops/threads.h"

#include <ATen/Parallel.h>

#include <atomic>
#include <thread>

#include "support/testing.h"

namespace headwise::test {
namespace {

TEST(Workers, RunEachTaskOnceAlsoInsideAParallelRegion) {
  const auto counts_are_one = [](std::int64_t tasks) {
    std::vector<std::atomic<int>> counts(tasks);
    ops::torch_workers().run(tasks, [&](std::int64_t task) { ++counts.at(task); });
    return std::all_of(counts.begin(), counts.end(), [](int count) { return count == 1; });
  };
  for (const std::int64_t tasks : {0, 1, 2, 3, 1001}) {
    EXPECT_TRUE(counts_are_one(tasks)) << tasks;
    at::parallel_for(
        0, 2, 1, [&](std::int64_t, std::int64_t) { EXPECT_TRUE(counts_are_one(tasks)) << tasks; });
  }
}

TEST(OneThread, HoldsForItsOwnThreadAndScopeAlone) {
  const int usual = at::get_num_threads();
  {
    const ops::OneThread not_small(kernel::l2_floats() + 1);
    EXPECT_EQ(at::get_num_threads(), usual);
    const ops::OneThread one_thread;
    EXPECT_EQ(ops::torch_workers().count, 1);
    std::jthread([&] { EXPECT_EQ(at::get_num_threads(), usual); }).join();
  }
  EXPECT_EQ(at::get_num_threads(), usual);
}

/// Calls of 0.1 ms each, which a team does in half that time, but for a `wait` in every tenth.
struct SmallCalls {
  /// The time that they take, over the time that they would take one thread.
  double run_for(double seconds, double wait) {
    constexpr double kAlone = 1e-4;
    const double start = now;
    double calls = 0;
    for (; now < start + seconds; ++calls) {
      const bool in_team = record.is_worth_calling(now);
      const double elapsed = in_team ? kAlone / 2 + (++in_teams % 10 == 0 ? wait : 0) : kAlone;
      now += elapsed;
      if (in_team) {
        record.add(now, elapsed, kAlone);
      }
    }
    return (now - start) / (calls * kAlone);
  }

  ops::TeamRecord record;
  double now = 100;
  int in_teams = 0;
};

TEST(TeamRecord, GivesWayToABusyNeighbourAndComesBack) {
  SmallCalls calls;
  EXPECT_NEAR(calls.run_for(60, 0), 0.5, 1e-6);
  EXPECT_LT(calls.run_for(5, 0.004), 1.05);  // 4.5, if it never gave way
  calls.run_for(1, 0);
  EXPECT_NEAR(calls.run_for(1, 0), 0.5, 1e-6);
}

TEST(TeamRecord, IsOnWatchOnlyAfterALongCall) {
  SmallCalls calls;
  calls.run_for(1, 0);
  EXPECT_FALSE(calls.record.is_on_watch(calls.now));
  calls.run_for(0.005, 0.004);
  EXPECT_TRUE(calls.record.is_on_watch(calls.now));
  calls.run_for(1, 0);
  EXPECT_FALSE(calls.record.is_on_watch(calls.now));
}

TEST(TeamRecord, ForgivesASingleHitch) {
  SmallCalls calls;
  calls.run_for(1, 0);
  calls.record.add(calls.now, /*elapsed=*/3, /*alone=*/1e-4);
  EXPECT_TRUE(calls.record.is_worth_calling(calls.now));
}

}  // namespace
}  // namespace headwise::test
