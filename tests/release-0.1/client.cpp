// A C++ host of release 0.1.
#include <cassert>
#include <weft/Weft.h>

int main() {
  weft::JitOptions Options;
  Options.Compile = {{"strict", "1"}};
  Options.Symbolic = {{0, 0, "Rows"}};
  auto Center = weft::jit(
      [](weft::Tensor X) -> weft::Value {
        weft::Tensor Mean = mean(X, -1, /*KeepDims=*/true);
        return {astype(X - Mean, X.dtype()), X[{"...", weft::range(1)}] * 2};
      },
      Options);

  float X[] = {1, 3, 10, 20}, Y[4], Z[2];
  weft::Array In(weft::DType::F32, {2, 2}, X);
  weft::Expected<std::vector<weft::Array>> Outputs = Center(In);
  assert(Outputs && (*Outputs)[0].as<float>()[3] == 5);
  weft::exitOnError(Center.call({{In},
                                 {weft::Array(weft::DType::F32, {2, 2}, Y),
                                  weft::Array(weft::DType::F32, {2, 1}, Z)}}));
  assert(Y[0] == -1 && Z[1] == 40);
  assert(Center(In, In).error().code() == WeftErrorInvalidArgument);

  weft::Graph G("negate");
  weft::Tensor Negated = -G.input("x", weft::DType::F32, {2, 2});
  G.output(Negated);
  weft::Schedule S(Negated);
  S.merge(Negated, 0);
  S.parallelize(Negated, 0, weft::Loop::Thread);
  weft::Function F = weft::exitOnError(G.compile(Center.context()));
  assert(weft::exitOnError(F.check(weft::Call({In})))[0].as<float>()[2] == -10);
  assert(weft::exitOnError(F.emit("ptx")).find(".entry") != std::string::npos);
}
