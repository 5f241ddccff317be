//===- RandomCalls.h - Drives the C API with arbitrary arguments ----------===//
// Every pointer is valid or null, as the API requires; all else may be
// nonsense. The seeded test and the libFuzzer program share this.
#ifndef WEFT_UNITTESTS_PLUGIN_RANDOMCALLS_H
#define WEFT_UNITTESTS_PLUGIN_RANDOMCALLS_H

#include "weft-c/Weft.h"
#include <cstdlib>
#include <deque>
#include <fuzzer/FuzzedDataProvider.h>
#include <vector>

namespace weft::test {
class RandomCalls {
public:
  unsigned Accepted = 0, Refused = 0, Ran = 0;

  RandomCalls(const uint8_t *Data, size_t Size) : Bytes(Data, Size) {
    WeftOption NoCache = {"cache_dir", ""};
    record(API.CreateContext(&NoCache, 1, nullptr, nullptr, &Context));
    record(API.CreateGraph("f", &Graph));
    for (int I = below(3); I >= 0; --I)
      addInput();
    for (int I = below(12); I >= 0; --I)
      addStep();
    if (!Values.empty())
      record(API.AddOutput(Graph, &Values.back()));

    WeftOption Option = {
        pick({"strict", "alias_views", "candidate", "arch", ""}),
        pick({"1", "0", "1", "sm_80", "-1"})};
    WeftFunctionRef Function = nullptr;
    record(API.CreateFunction(orNull(Context), orNull(Graph), orNull(&Option),
                              rarely(), &Function));
    API.ReleaseGraph(Graph);
    call(Function);
    API.ReleaseContext(Context);
    API.ReleaseFunction(Function);
  }

private:
  int below(int Limit) { return Bytes.ConsumeIntegralInRange(0, Limit - 1); }
  bool rarely() { return below(24) == 1; }
  template <typename T> T pick(std::initializer_list<T> From) {
    return From.begin()[below(From.size())];
  }
  template <typename T> T *orNull(T *Pointer) {
    return rarely() && rarely() ? nullptr : Pointer;
  }
  int64_t integer() {
    return rarely() ? pick<int64_t>({INT64_MIN, INT64_MAX, -9, 1LL << 58})
                    : pick({3, 1, 0, 2, -1, 3});
  }
  const char *word() {
    return orNull(pick({"N", "f32", "i32", "bool", "thread", "add", "...", "x",
                        "", "a b\"\n", "\xff"}));
  }
  DLDataType type() {
    if (rarely())
      return {uint8_t(below(14)), uint8_t(8 << below(4)), uint16_t(below(3))};
    return {pick<uint8_t>({kDLFloat, kDLFloat, kDLInt}), 32, 1};
  }

  /// A failure has a known code and a message, and is never Weft's own fault.
  bool record(WeftError *Err) {
    ++(Err ? Refused : Accepted);
    if (Err && (Err->Code < 1 || Err->Code >= WeftErrorInternal ||
                Err->Code == WeftErrorDevice || !*Err->Message)) {
      std::fprintf(stderr, "error %d: %s\n", Err->Code, Err->Message);
      std::abort();
    }
    API.ReleaseError(Err);
    return !Err;
  }

  WeftArgument argument(int Depth) {
    WeftArgument A = {};
    int Choice = below(16);
    if (Choice < 9 && !Values.empty()) {
      A = Values[Values.size() - 1 - below(Values.size())];
      if (A.Kind == WeftArgumentValue && rarely())
        A.Integer = integer();
    } else if (Choice < 12) {
      A = {WeftArgumentInteger, nullptr, integer()};
    } else if (Choice < 14 && Depth < 3) {
      A = list(below(4), [&] { return argument(Depth + 1); });
    } else {
      A = {pick({0, 1, 3, 4, 5, 5, 6, 8, -1}), nullptr, integer(), 0.5, word()};
    }
    A.Keyword =
        rarely() ? pick({"axis", "keepdims", "shape", "", "?"}) : nullptr;
    return A;
  }
  template <typename MakeTy> WeftArgument list(int Size, MakeTy Make) {
    std::vector<WeftArgument> &Items = Lists.emplace_back();
    for (int I = 0; I < Size; ++I)
      Items.push_back(Make());
    return {WeftArgumentList, nullptr, Size, 0, nullptr, orNull(Items.data())};
  }

  void addInput() {
    WeftArgument Attributes[2], Result;
    for (WeftArgument &A : Attributes)
      A = list(rarely() ? 17 : below(3), [&] {
        return WeftArgument{rarely() ? WeftArgumentSymbol : WeftArgumentInteger,
                            nullptr, rarely() ? integer() : 3, 0, "N"};
      });
    Attributes[0].Keyword = "shape";
    Attributes[1].Keyword = pick({"order", "strides", "align", "host"});
    if (record(API.AddInput(orNull(Graph), rarely() ? word() : nullptr, type(),
                            orNull(Attributes), 1 + (below(6) == 1),
                            orNull(&Result))))
      Values.push_back(Result);
  }

  void addStep() {
    WeftArgument Result,
        Given = list(1 + below(3), [&] { return argument(0); });
    if (rarely()) {
      record(API.AddCommand(
          Graph, pick({"split", "merge", "parallelize", "cache_after", "?"}),
          Given.Items, Given.Integer, rarely() ? &Result : nullptr));
    } else if (rarely()) {
      record(API.SetName(Graph, Given.Items, word()));
      record(API.DefineOp(Graph, word(), word()));
    } else if (record(API.AddOp(
                   orNull(Graph),
                   orNull(
                       pick({"add",    "multiply",    "abs",       "sum",
                             "max",    "reshape",     "transpose", "where",
                             "astype", "concatenate", "pad",       "subscript",
                             "shape",  "update",      "layout",    "split",
                             "flip",   "cumsum",      "take",      "nothing"})),
                   Given.Items, Given.Integer, orNull(&Result)))) {
      Values.push_back(Result);
    }
  }

  void call(WeftFunctionRef Function) {
    WeftSize N = {"N", 3};
    WeftCall Call = {rarely() ? size_t(8) : sizeof(Call)};
    WeftFunctionInfo Info = {sizeof(Info)};
    record(API.DescribeFunction(Function, &Info));
    std::vector<DLManagedTensor *> Made(Info.NumInputs);
    Call.Sizes = orNull(&N);
    Call.NumSizes = below(4) == 1;
    if (!record(API.CreateInputs(Function, &Call, 0, Made.data())))
      return;

    // A description may be wrong, but it never reaches outside its memory.
    std::vector<DLTensor> Inputs;
    for (DLManagedTensor *Tensor : Made) {
      DLTensor &T = Inputs.emplace_back(Tensor->dl_tensor);
      if (rarely())
        T.ndim = pick({-1, 99});
      if (rarely())
        T.dtype.lanes = 2;
      if (rarely())
        T.device.device_type = kDLOpenCL;
      if (T.ndim > 0 && Tensor->dl_tensor.ndim && rarely())
        T.shape[0] = pick<int64_t>({-1, 0, INT64_MIN});
      T.shape = orNull(T.shape);
    }
    Call.Inputs = orNull(Inputs.data());
    Call.NumInputs = Inputs.size() - (!Inputs.empty() && rarely());
    Call.Flags = rarely() ? below(4) : 0;
    Call.User = this;
    Call.AllocateOutput = [](void *User, size_t,
                             const WeftOutput *Output) -> void * {
      if (Output->Bytes > 1 << 20)
        return nullptr;
      return static_cast<RandomCalls *>(User)
          ->Outputs.emplace_back(Output->Bytes + 1)
          .data();
    };
    char *Text = nullptr;
    record(API.Emit(Function, orNull(&Call),
                    orNull(pick({"report", "schedule", "dot", "x"})), &Text));
    API.ReleaseText(Text);
    Ran += record(API.Check(Function, orNull(&Call), nullptr));
    for (DLManagedTensor *Tensor : Made)
      Tensor->deleter(Tensor);
  }

  const WeftPluginInfo &API = *weftGetPluginInfo();
  FuzzedDataProvider Bytes;
  WeftContextRef Context = nullptr;
  WeftGraphRef Graph = nullptr;
  std::vector<WeftArgument> Values;
  std::deque<std::vector<WeftArgument>> Lists;
  std::deque<std::vector<char>> Outputs;
};
} // namespace weft::test

#endif // WEFT_UNITTESTS_PLUGIN_RANDOMCALLS_H
