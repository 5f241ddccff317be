//===- rmsnorm.cpp - weft::jit on tensors from a file ---------------------===//
// example-rmsnorm INPUTS OUTPUTS reads "x" and "weight" from one safetensors
// file, and writes the result to another.
#include "Support/Safetensors.h"
#include "Support/Tool.h"
#include <weft/Weft.h>

using weft::exitOnError;

int main(int Argc, char **Argv) {
  if (Argc != 3) {
    std::fprintf(stderr, "usage: %s INPUTS OUTPUTS\n", Argv[0]);
    return 2;
  }
  auto RMSNorm = weft::jit([](weft::Tensor X, weft::Tensor W) {
    weft::Tensor F = astype(X, weft::DType::F32);
    return astype(F * rsqrt(mean(F * F, -1, /*KeepDims=*/true) + 1e-6) * W,
                  X.dtype());
  });

  const weft::Context &Context = RMSNorm.context();
  auto File = weft::tool::readFile(Argv[1]);
  auto Inputs = exitOnError(
      weft::tool::readSafetensors(File->getBuffer(), {"x", "weight"}));
  DLDevice Device = Context.bestDevice();
  for (weft::Array &Input : Inputs)
    Input = exitOnError(Context.copy(Input, Device));

  weft::Array Y = exitOnError(RMSNorm(Inputs[0], Inputs[1]))[0];

  Y = exitOnError(Context.copy(Y, weft::Host));
  weft::tool::writeFile(Argv[2],
                        [&](auto &OS) { weft::tool::writeSafetensors(OS, Y); });
  std::printf("ran on %s\n", Context.describe(Device)->Name);
}
