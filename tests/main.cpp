#define CATCH_CONFIG_RUNNER
#if defined(TILEWISE_CATCH2_V2)
#define CATCH_CONFIG_DEFAULT_REPORTER "console-with-skips"
#endif
#include "catch.hpp"

#if defined(TILEWISE_CATCH2_V2)
namespace {

std::set<std::string> reasons_to_skip;  // Of the test that is running.

// Counts as version 3 does: a test that skipped any of its cases, and failed none, is skipped.
class ReporterWithSkips : public Catch::ConsoleReporter {
 public:
  using ConsoleReporter::ConsoleReporter;

  void testCaseEnded(const Catch::TestCaseStats& stats) override {
    for (const std::string& reason : reasons_to_skip)
      stream << "SKIPPED: " << stats.testInfo.name << ": " << reason << '\n';
    skipped_ += !reasons_to_skip.empty() && stats.totals.testCases.allPassed() ? 1 : 0;
    reasons_to_skip.clear();
    ConsoleReporter::testCaseEnded(stats);
  }

  void testRunEnded(const Catch::TestRunStats& stats) override {
    if (skipped_ == 0) return ConsoleReporter::testRunEnded(stats);
    const auto& [error, assertions, tests] = stats.totals;
    stream << "test cases: " << tests.total() << " | " << tests.passed - skipped_ << " passed | "
           << skipped_ << " skipped | " << tests.total() - tests.passed << " failed\n"
           << "assertions: " << assertions.total() << " | " << assertions.passed << " passed | "
           << assertions.total() - assertions.passed << " failed\n";
  }

 private:
  std::size_t skipped_ = 0;
};

CATCH_REGISTER_REPORTER("console-with-skips", ReporterWithSkips)

}  // namespace

void Catch::skip_test(const std::string& reason) {
  reasons_to_skip.insert(reason);
  throw TestSkipException{};
}
#endif

// A test program may define this, to consume leading arguments or to decline to run.
[[gnu::weak]] int before_tests(int& /*argc*/, char**& /*argv*/) { return 0; }

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): that fails the test.
  if (const int status = before_tests(argc, argv); status != 0) return status;
  return Catch::Session().run(argc, argv) == 0 ? 0 : 1;
}
