//===- RunProgram.cpp - Running programs in tests -------------------------===//
#include "Support/RunProgram.h"
#include "weft/Interpreter/Interpreter.h"

using namespace weft;

std::shared_ptr<Context> weft::testContext() {
  // Never destroyed, as the driver may shut down first.
  static auto *Shared = [] {
    ContextOptions Options = ContextOptions::fromEnvironment();
    Options.CacheDirectory.clear();
    return new std::shared_ptr(std::make_shared<Context>(Options));
  }();
  return *Shared;
}

Device *weft::testGPU() {
  static Device *Found = []() -> Device * {
    Expected<Device &> GPU = testContext()->gpu();
    if (GPU)
      return &*GPU;
    EXPECT_TRUE(failsWith(GPU.takeError(), ErrorCode::Unsupported));
    return nullptr;
  }();
  return Found;
}

testing::AssertionResult weft::succeeds(Error Err) {
  if (Err)
    return testing::AssertionFailure() << toString(std::move(Err));
  return testing::AssertionSuccess();
}

testing::AssertionResult weft::failsWith(Error Err, ErrorCode Code,
                                         StringRef Text) {
  testing::AssertionResult Result = testing::AssertionFailure() << "no error";
  llvm::handleAllErrors(std::move(Err), [&](const Diagnostic &D) {
    Result = testing::AssertionResult(D.Code == Code &&
                                      StringRef(D.Message).contains(Text))
             << "error " << int(D.Code) << ": " << D.Message;
  });
  return Result;
}

void DeviceTensor::allocate(size_t Offset) {
  int64_t Below = 0, Elements = 1;
  for (auto [Extent, Stride] : llvm::zip_equal(Extents, Strides)) {
    Below += std::max<int64_t>(0, -Stride * (Extent - 1));
    Elements += std::abs(Stride * (Extent - 1));
  }
  Bytes = Offset + Elements * sizeOf(Type);
  Memory.reset(static_cast<char *>(cantFail(On->allocate(Bytes))),
               [On = On](char *Old) { On->free(Old); });
  Data = Memory.get() + Offset + Below * sizeOf(Type);
}

DeviceTensor::DeviceTensor(Device &On, const HostTensor &Values,
                           ArrayRef<int64_t> Given, size_t Offset)
    : On(&On), Type(Values.Type), Extents(ArrayRef(Values.Extents)),
      Strides(Given) {
  if (Strides.empty())
    for (const Expr &E : denseStrides(Shape(Extents.begin(), Extents.end())))
      Strides.push_back(E.constant());
  allocate(Offset);
  std::vector<char> Staged(Bytes, -1);
  Values.store(Staged.data() + (Data - Memory.get()), Strides);
  EXPECT_TRUE(succeeds(On.copy(Memory.get(), Staged.data(), Bytes, nullptr)));
  EXPECT_TRUE(succeeds(On.wait(nullptr)));
}

DeviceTensor::DeviceTensor(Device &On, const OutputLayout &Layout)
    : On(&On), Type(Layout.Type), Extents(Layout.Extents),
      Strides(Layout.Strides) {
  allocate(0);
  std::vector<uint8_t> NaNs(Bytes, 0xff);
  EXPECT_TRUE(succeeds(On.copy(Memory.get(), NaNs.data(), Bytes, nullptr)));
  EXPECT_TRUE(succeeds(On.wait(nullptr)));
}

HostTensor DeviceTensor::read() const {
  std::vector<char> Staged(Bytes);
  EXPECT_TRUE(succeeds(On->copy(Staged.data(), Memory.get(), Bytes, nullptr)));
  HostTensor Values(Type, Extents);
  Values.load(Staged.data() + (Data - Memory.get()), Strides);
  return Values;
}

DeviceTensor DeviceTensor::view(const OutputLayout &Layout) const {
  DeviceTensor View = *this;
  View.Type = Layout.Type;
  View.Extents = Layout.Extents;
  View.Strides = Layout.Strides;
  View.Data += Layout.Offset;
  return View;
}

Expected<std::vector<HostTensor>> weft::runFunction(Function &F, Device &On,
                                                    ArrayRef<HostTensor> Inputs,
                                                    const SymbolValues &Sizes,
                                                    Counters *Count,
                                                    bool *IndexOutOfRange) {
  std::vector<DeviceTensor> In, Out;
  std::vector<TensorRef> Refs;
  for (auto [I, Values] : llvm::zip_equal(F.source().Function.Inputs, Inputs)) {
    auto Strides = evaluateSizes(I.Strides.value_or(Shape()), Sizes);
    if (!Strides)
      return Strides.takeError();
    Refs.push_back(
        In.emplace_back(On, Values, *Strides, I.Alignment % 16).ref());
    if (I.OnHost)
      Refs.back().Data = const_cast<uint8_t *>(Values.Bytes.data());
  }
  std::vector<int64_t> Free;
  for (const std::string &Name : F.freeSymbols())
    if (auto Found = Sizes.find(Name); Found != Sizes.end())
      Free.push_back(Found->second);

  auto Allocate = [&](unsigned, const OutputLayout &L) -> Expected<void *> {
    Out.push_back(L.Input ? In[*L.Input].view(L) : DeviceTensor(On, L));
    return Out.back().ref().Data;
  };
  Error Err = F.call(On, {Refs, {}, Free},
                     {.AllocateOutput = Allocate, .Count = Count});
  if (!Err)
    Err = On.wait(nullptr);
  Err =
      handleErrors(std::move(Err), [&](std::unique_ptr<Diagnostic> D) -> Error {
        if (!IndexOutOfRange || D->Code != ErrorCode::IndexOutOfRange)
          return Error(std::move(D));
        *IndexOutOfRange = true;
        return Error::success();
      });
  if (Err)
    return Err;
  std::vector<HostTensor> Outputs;
  for (const DeviceTensor &T : Out)
    Outputs.push_back(T.read());
  return Outputs;
}

static Error check(const Module &M, const RunOptions &Options,
                   Counters &Count) {
  Expected<std::vector<HostTensor>> Inputs =
      Options.Inputs.empty() ? randomInputs(M.Function, Options.Sizes, 1)
                             : Options.Inputs;
  if (!Inputs)
    return Inputs.takeError();
  Expected<Device &> Simulator = testContext()->simulator(Options.Architecture);
  if (!Simulator)
    return Simulator.takeError();
  Function F(testContext(), M, Options.Compile);
  for (Device *On : {&*Simulator, testGPU()}) {
    if (!On)
      continue;
    bool OutOfRange = false;
    auto Outputs =
        runFunction(F, *On, *Inputs, Options.Sizes,
                    On->isSimulator() ? &Count : nullptr, &OutOfRange);
    if (!Outputs)
      return Outputs.takeError();
    Expected<Comparison> Result =
        compareWithInterpreter(M.Function, *Inputs, *Outputs, {Options.Sizes});
    if (!Result)
      return Result.takeError();
    if (!Result->matches())
      return makeError(ErrorCode::Mismatch,
                       On->name() + ": " + Result->Mismatch);
    EXPECT_EQ(OutOfRange, Result->IndexOutOfRange) << On->name().str();
  }
  return Error::success();
}

Counters weft::checkProgram(const Module &M, const RunOptions &Options) {
  Counters Count;
  EXPECT_TRUE(succeeds(check(M, Options, Count))) << printModule(M);
  return Count;
}

Counters weft::checkProgram(StringRef Text, const RunOptions &Options) {
  Expected<Module> M = parseModule(Text);
  if (M)
    return checkProgram(*M, Options);
  ADD_FAILURE() << toString(M.takeError()) << " in\n" << Text.str();
  return {};
}
