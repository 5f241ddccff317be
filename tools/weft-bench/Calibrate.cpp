//===- Calibrate.cpp - Measures the rates of a device ---------------------===//
// Each rate comes from a kernel with a fixed schedule that only this rate
// bounds. On the simulator the kernels are tiny, and the results mean nothing.
#include "Bench.h"
#include "llvm/Support/FormatVariadic.h"
#include <cmath>

using namespace weft;
using namespace weft::tool;
using llvm::formatv;

/// A copy whose schedule is fixed, so that the scheduler cannot lower the bar.
static std::string copyKernel(int64_t Elements, int VectorsPerThread) {
  return formatv(R"(func copy(x: f32[{0}]) {{
  y = -x
  return y
}
schedule {{
  split(y, 0, 4)
  split(y, 0, 128)
  split(y, 0, {1})
  parallelize(y, 0, grid)
  parallelize(y, 1, unroll)
  parallelize(y, 2, thread)
  parallelize(y, 3, vector)
})",
                 Elements, VectorsPerThread);
}

double tool::copyBandwidth(const Settings &S) {
  int64_t Elements = S.onGPU() ? 1 << 28 : 1 << 16;
  std::vector<Array> Random;
  double ByKernel = INFINITY;
  for (int Vectors : {1, 2}) {
    Function Negate = exitOnError(
        Function::parse(S.Owner, copyKernel(Elements, Vectors), S.Compile(0)));
    Random = exitOnError(Negate.createInputs(Call().on(S.Device)));
    rest();
    ByKernel =
        std::min(ByKernel, exitOnError(Negate.time(Call(views(Random)))));
  }
  const Array &From = Random[0];
  if (!S.onGPU())
    return 2 * From.bytes() / ByKernel;

  constexpr int Copies = 10;
  struct Job {
    WeftContextRef Owner;
    Array To, From;
  } Copy = {S.Owner.get(), exitOnError(S.Owner.allocate(From)), From};
  auto Enqueue = [](void *User, void *Stream) {
    Job &J = *static_cast<Job *>(User);
    WeftError *Err = nullptr;
    for (int I = 0; I < Copies && !Err; ++I)
      Err = api().CopyTensor(J.Owner, &J.To, &J.From, Stream);
    return Err;
  };
  double ByDriver;
  rest();
  exitOnError(api().Time(S.Owner.get(), S.Device, Enqueue, &Copy, &ByDriver));
  return 2 * From.bytes() / std::min(ByKernel, ByDriver / Copies);
}

static double secondsOf(const Settings &S, const std::string &Text) {
  Function F = exitOnError(Function::parse(S.Owner, Text, S.Compile(0)));
  std::vector<Array> Inputs = exitOnError(F.createInputs(Call().on(S.Device)));
  rest();
  return exitOnError(F.time(Call(views(Inputs)), L2::Warm));
}

/// The bytes a second that blocks read from a tensor that stays in L2.
static double cacheBandwidth(const Settings &S, int64_t L2Bytes) {
  constexpr int64_t Depth = 32, Tile = 512;
  // The tensor fills a quarter of L2. An odd number of tiles keeps the blocks
  // that read the same one on different multiprocessors, and so out of L1.
  int64_t Tiles = S.onGPU() ? (L2Bytes / 4 / (Depth * Tile * 4) - 1) | 1 : 1,
          Passes = S.onGPU() ? 32 : 2;
  std::string Text =
      formatv(R"(func reread(x: f32[{0}, 1, {1}], w: f32[{2}, 1]) {{
  s = x + w
  y = max(s, axis=0)
  return y
}
schedule {{
  reorder(y, [1, 2, 0])
  split(y, 1, 4)
  split(y, 1, 128)
  split(y, 4, 8)
  reorder(y, [0, 1, 4, 5, 2, 3])
  parallelize(y, 0, grid)
  parallelize(y, 1, grid)
  parallelize(y, 3, unroll)
  parallelize(y, 4, thread)
  parallelize(y, 5, vector)
  propagate(y)
  inline_most()
})",
              Depth, Tiles * Tile, Passes);
  return 4.0 * Depth * Tiles * Tile * Passes / secondsOf(S, Text);
}

/// The instructions a second that all warps together issue in a long chain of
/// multiply-adds.
static double issueRate(const Settings &S) {
  constexpr int64_t Chain = 512, WarpSize = 32;
  int64_t Elements = S.onGPU() ? 1 << 24 : 1 << 9;
  std::string Text = formatv("func chain(x: f32[{0}]) {{\n  y = x\n", Elements);
  for (int64_t I = 0; I < Chain; ++I)
    Text += "  y = fma(y, y, -0.5)\n";
  Text += R"(  return y
}
schedule {
  split(y, 0, 4)
  split(y, 0, 128)
  parallelize(y, 0, grid)
  parallelize(y, 1, thread)
  parallelize(y, 2, vector)
  propagate(y)
  inline_most()
})";
  return double(Elements) / WarpSize * Chain / secondsOf(S, Text);
}

llvm::json::Object tool::calibrate(const Settings &S) {
  WeftDeviceInfo Device = exitOnError(S.Owner.describe(S.Device));
  auto Billions = [](double Rate) {
    return std::max<int64_t>(std::llround(Rate / 1e9), 1);
  };
  return llvm::json::Object{
      {"card", std::string(Device.Name)},
      {"architecture", "sm_" + std::to_string(Device.Architecture)},
      {"dram_gb_per_s", Billions(copyBandwidth(S))},
      {"l2_gb_per_s", Billions(cacheBandwidth(S, Device.L2Bytes))},
      {"warp_instructions_per_ns", Billions(issueRate(S))}};
}
