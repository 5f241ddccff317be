//===- custom_op.cpp - An elementwise op in LLVM IR -----------------------===//
// The op fuses like a built-in one: here into the sum that reads it.
#include <weft/Weft.h>

using weft::exitOnError;

static const char CountOnes[] = R"(
define i32 @count_ones(i32 %x) {
  %n = call i32 @llvm.ctpop.i32(i32 %x)
  ret i32 %n
})";

int main() {
  auto HammingDistance = weft::jit([](weft::Tensor A, weft::Tensor B) {
    weft::Graph(A).defineOp("count_ones", CountOnes);
    return sum(weft::custom("count_ones", {A ^ B}), -1);
  });

  const weft::Context &Context = HammingDistance.context();
  DLDevice Device = Context.bestDevice();
  int32_t Codes[2][2] = {{0b1011, -1}, {0b0001, 0}}, Query[2] = {0b0001, 1};
  weft::Array A = exitOnError(
      Context.copy(weft::Array(weft::DType::I32, {2, 2}, Codes), Device));
  weft::Array B = exitOnError(
      Context.copy(weft::Array(weft::DType::I32, {2}, Query), Device));

  weft::Array Result = exitOnError(HammingDistance(A, B))[0];
  Result = exitOnError(Context.copy(Result, weft::Host));
  const int64_t *Distances = Result.as<int64_t>();
  std::printf("distances: %ld, %ld\n", Distances[0], Distances[1]);
  return Distances[0] == 33 && Distances[1] == 1 ? 0 : 1;
}
