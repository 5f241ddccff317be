//===- RunProgram.h - Running programs in tests ---------------------------===//
#ifndef WEFT_UNITTESTS_SUPPORT_RUNPROGRAM_H
#define WEFT_UNITTESTS_SUPPORT_RUNPROGRAM_H

#include "weft/Interpreter/HostTensor.h"
#include "weft/Runtime/Function.h"
#include "gtest/gtest.h"

namespace weft {
/// A context without a disk cache, which all tests share.
std::shared_ptr<Context> testContext();
/// Its GPU, or null.
Device *testGPU();

/// A tensor on a device. What goes wrong fails the test.
class DeviceTensor {
public:
  /// Row-major without \p Strides, and \p Offset bytes off alignment.
  DeviceTensor(Device &On, const HostTensor &Values,
               ArrayRef<int64_t> Strides = {}, size_t Offset = 0);
  /// Memory for an output.
  DeviceTensor(Device &On, const OutputLayout &Layout);

  TensorRef ref() const {
    return {Data, Extents.data(), Strides.data(), unsigned(Extents.size()),
            Type};
  }
  /// The values, once the device's default stream has got here.
  HostTensor read() const;
  /// Another tensor in the same memory.
  DeviceTensor view(const OutputLayout &Layout) const;

private:
  void allocate(size_t Offset);

  Device *On;
  DType Type;
  std::vector<int64_t> Extents, Strides;
  std::shared_ptr<char> Memory;
  size_t Bytes = 0;
  char *Data = nullptr;
};

/// Lays \p Inputs out as \p F declares, calls it and waits for the outputs. If
/// \p IndexOutOfRange is given, that error only sets it.
Expected<std::vector<HostTensor>> runFunction(Function &F, Device &On,
                                              ArrayRef<HostTensor> Inputs,
                                              const SymbolValues &Sizes = {},
                                              Counters *Count = nullptr,
                                              bool *IndexOutOfRange = nullptr);

struct RunOptions {
  SymbolValues Sizes = {};
  StringRef Architecture = "sm_90"; ///< The simulator's.
  CompileOptions Compile = {.LibraryMatmul = true};
  /// None means random ones.
  std::vector<HostTensor> Inputs = {};
};

/// Runs a program on the simulator, and on the GPU if there is one. The test
/// fails unless they agree with the interpreter. Returns the simulator's
/// counts.
Counters checkProgram(const Module &M, const RunOptions &Options = {});
Counters checkProgram(StringRef Text, const RunOptions &Options = {});

/// Success, or the error's message.
testing::AssertionResult succeeds(Error Err);
/// Whether \p Err has \p Code, and a message that contains \p Text.
testing::AssertionResult failsWith(Error Err, ErrorCode Code,
                                   StringRef Text = "");
} // namespace weft

#define WEFT_REQUIRE_GPU()                                                     \
  if (!::weft::testGPU())                                                      \
  GTEST_SKIP() << "there is no GPU"

#endif // WEFT_UNITTESTS_SUPPORT_RUNPROGRAM_H
