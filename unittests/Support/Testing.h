//===- Testing.h - What all tests share -----------------------------------===//
#ifndef WEFT_UNITTESTS_SUPPORT_TESTING_H
#define WEFT_UNITTESTS_SUPPORT_TESTING_H

#include "llvm/ADT/StringRef.h"
#include "gtest/gtest.h"
#include <cstdlib>

namespace weft {
/// Whether \p Text satisfies the CHECK lines in \p Patterns.
testing::AssertionResult matchesFileCheck(llvm::StringRef Text,
                                          llvm::StringRef Patterns);

bool hasPtxas();
/// Whether ptxas accepts \p PTX for an architecture such as "sm_90".
testing::AssertionResult ptxasAccepts(llvm::StringRef PTX,
                                      llvm::StringRef Architecture);
} // namespace weft

/// Skips a test whose tool is not installed. In CI that is a failure.
#define WEFT_REQUIRE_TOOL(Present, Name)                                       \
  do {                                                                         \
    if (Present)                                                               \
      break;                                                                   \
    ASSERT_FALSE(std::getenv("CI")) << (Name) << " is not installed";          \
    GTEST_SKIP() << (Name) << " is not installed";                             \
  } while (false)

#endif // WEFT_UNITTESTS_SUPPORT_TESTING_H
