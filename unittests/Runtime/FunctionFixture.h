//===- FunctionFixture.h - A context and memory to call with --------------===//
#ifndef WEFT_UNITTESTS_RUNTIME_FUNCTIONFIXTURE_H
#define WEFT_UNITTESTS_RUNTIME_FUNCTIONFIXTURE_H

#include "Support/RunProgram.h"
#include <numeric>

namespace weft::fixture {
using Sizes = std::vector<int64_t>;

constexpr StringRef Double = "func twice(x: f32[M, N]) {\n return x * 2\n}";

/// A view of host memory.
struct View {
  void *Data;
  Sizes Extents, Strides = {};
  DType Type = DType::F32;

  operator TensorRef() const {
    return {Data, Extents.data(), Strides.empty() ? nullptr : Strides.data(),
            unsigned(Extents.size()), Type};
  }
  std::vector<double> values() const {
    HostTensor Values(Type, Extents);
    Sizes Steps = Strides;
    if (Steps.empty())
      for (const Expr &E : denseStrides(Shape(Extents.begin(), Extents.end())))
        Steps.push_back(E.constant());
    Values.load(Data, Steps);
    return Values.values();
  }
};

class FunctionTest : public testing::Test {
protected:
  ContextOptions Options;
  std::shared_ptr<Context> Owner;
  Device *On = nullptr;
  /// Two arrays, of which the first counts up from 0.
  std::vector<float> Memory = std::vector<float>(1 << 22);
  float *X = Memory.data(), *Y = X + (1 << 21);

  void SetUp() override {
    std::iota(X, Y, 0.0F);
    restart();
  }
  /// Is as good as a new process.
  void restart() {
    Owner = std::make_shared<Context>(Options);
    On = &cantFail(Owner->simulator());
  }
  Function make(StringRef Text, const CompileOptions &With = {}) {
    return {Owner, cantFail(parseModule(Text)), With};
  }
  Error call(Function &F, ArrayRef<TensorRef> In, ArrayRef<TensorRef> Out,
             const CallOptions &With = {}) {
    return F.call(*On, {In, Out}, With);
  }
  void expectDoubles(Function &F, const View &In, const View &Out) {
    std::vector<double> Wanted = In.values();
    for (double &V : Wanted)
      V *= 2;
    ASSERT_TRUE(succeeds(call(F, {In}, {Out})));
    EXPECT_EQ(Out.values(), Wanted);
  }
  void expectDoubles(Function &F, const View &In) {
    expectDoubles(F, In, {Y, In.Extents});
  }
  /// Of the input in what a call with \p In would compile.
  static std::string layoutOf(Function &F, const View &In) {
    TensorRef Ref = In;
    Device &On = cantFail(testContext()->simulator("sm_90"));
    std::string Text =
        cantFail(cantFail(F.inspect(On, Arguments{Ref})).emit("graph"));
    return StringRef(Text).split('{').first.str();
  }
};
} // namespace weft::fixture

#endif // WEFT_UNITTESTS_RUNTIME_FUNCTIONFIXTURE_H
