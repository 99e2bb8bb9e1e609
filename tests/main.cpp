#define CATCH_CONFIG_RUNNER
#include "catch.hpp"

// A test program may define this, to consume leading arguments or to decline to run.
[[gnu::weak]] int before_tests(int& /*argc*/, char**& /*argv*/) { return 0; }

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): that fails the test.
  if (const int status = before_tests(argc, argv); status != 0) return status;
  return Catch::Session().run(argc, argv) == 0 ? 0 : 1;
}
