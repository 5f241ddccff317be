//===- rmsnorm.cpp - weft::jit on tensors from a file ---------------------===//
// example-rmsnorm INPUTS OUTPUTS reads "x" and "weight" from one safetensors
// file, and writes the result to another.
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
  DLDevice Device = Context.bestDevice();
  auto File = exitOnError(weft::Safetensors::open(Argv[1]));
  std::vector<weft::Array> Inputs;
  for (const char *Name : {"x", "weight"})
    Inputs.push_back(
        exitOnError(Context.copy(exitOnError(File.find(Name)), Device)));

  weft::Array Y = exitOnError(RMSNorm(Inputs))[0];

  exitOnError(weft::Safetensors::save(Context, {{"0", Y}}, Argv[2]));
  std::printf("ran on %s\n", Context.describe(Device)->Name);
}
