/* A C host of release 0.1. The offsets stand for hosts that are not rebuilt. */
#include <assert.h>
#include <stdio.h>
#include <string.h>
#include <weft-c/Weft.h>

#define AT(Struct, Member, Offset)                                             \
  static_assert(offsetof(Struct, Member) == (Offset), #Member)
AT(WeftError, Code, 8);
AT(WeftError, Line, 12);
AT(WeftError, Column, 16);
AT(WeftError, Message, 24);
AT(WeftArgument, Keyword, 8);
AT(WeftArgument, Integer, 16);
AT(WeftArgument, Real, 24);
AT(WeftArgument, Text, 32);
AT(WeftArgument, Items, 40);
AT(WeftFunctionInfo, Name, 8);
AT(WeftFunctionInfo, NumInputs, 16);
AT(WeftFunctionInfo, NumOutputs, 24);
AT(WeftFunctionInfo, InputNames, 32);
AT(WeftFunctionInfo, NumSpecializations, 40);
AT(WeftDeviceInfo, Name, 8);
AT(WeftDeviceInfo, Architecture, 16);
AT(WeftDeviceInfo, L2Bytes, 24);
AT(WeftCacheInfo, Compiled, 8);
AT(WeftCacheInfo, FromMemory, 16);
AT(WeftCacheInfo, FromDisk, 24);
AT(WeftOutput, Tensor, 8);
AT(WeftOutput, Input, 56);
AT(WeftOutput, Bytes, 64);
AT(WeftLaunch, Name, 8);
AT(WeftLaunch, Function, 16);
AT(WeftLaunch, Grid, 24);
AT(WeftLaunch, Block, 28);
AT(WeftLaunch, Cluster, 32);
AT(WeftLaunch, SharedBytes, 36);
AT(WeftLaunch, Registers, 40);
AT(WeftLaunch, SpillBytes, 44);
AT(WeftLaunch, Arguments, 48);
AT(WeftLaunch, NumArguments, 56);
AT(WeftCounters, Launches, 8);
AT(WeftCounters, BytesRead, 16);
AT(WeftCounters, BytesWritten, 24);
AT(WeftCounters, SectorsRead, 32);
AT(WeftCounters, SectorsWritten, 40);
AT(WeftCounters, BankConflicts, 48);
AT(WeftCall, Inputs, 8);
AT(WeftCall, NumInputs, 16);
AT(WeftCall, Outputs, 24);
AT(WeftCall, NumOutputs, 32);
AT(WeftCall, Sizes, 40);
AT(WeftCall, NumSizes, 48);
AT(WeftCall, Device, 56);
AT(WeftCall, Stream, 64);
AT(WeftCall, Flags, 72);
AT(WeftCall, User, 80);
AT(WeftCall, AllocateOutput, 88);
AT(WeftCall, Workspace, 96);
AT(WeftCall, WorkspaceBytes, 104);
AT(WeftCall, Allocate, 112);
AT(WeftCall, Free, 120);
AT(WeftCall, Intercept, 128);
AT(WeftCall, Counters, 136);
AT(WeftPluginInfo, APIVersion, 8);
AT(WeftPluginInfo, Version, 16);
AT(WeftPluginInfo, ReleaseError, 24);
AT(WeftPluginInfo, ReleaseText, 32);
AT(WeftPluginInfo, ReleaseContext, 40);
AT(WeftPluginInfo, ReleaseGraph, 48);
AT(WeftPluginInfo, ReleaseFunction, 56);
AT(WeftPluginInfo, CreateContext, 64);
AT(WeftPluginInfo, DescribeDevice, 72);
AT(WeftPluginInfo, DescribeCache, 80);
AT(WeftPluginInfo, ParseGraph, 88);
AT(WeftPluginInfo, CreateGraph, 96);
AT(WeftPluginInfo, AddInput, 104);
AT(WeftPluginInfo, AddOp, 112);
AT(WeftPluginInfo, AddOutput, 120);
AT(WeftPluginInfo, AddCommand, 128);
AT(WeftPluginInfo, DefineOp, 136);
AT(WeftPluginInfo, SetName, 144);
AT(WeftPluginInfo, CreateFunction, 152);
AT(WeftPluginInfo, DescribeFunction, 160);
AT(WeftPluginInfo, Call, 168);
AT(WeftPluginInfo, Prepare, 176);
AT(WeftPluginInfo, Check, 184);
AT(WeftPluginInfo, Emit, 192);
AT(WeftPluginInfo, Wait, 200);
AT(WeftPluginInfo, Poll, 208);
AT(WeftPluginInfo, Time, 216);
AT(WeftPluginInfo, CreateTensor, 224);
AT(WeftPluginInfo, CreateInputs, 232);
AT(WeftPluginInfo, CopyTensor, 240);
static_assert(sizeof(WeftArgument) == 48 && sizeof(WeftOption) == 16 &&
                  sizeof(WeftSize) == 16,
              "elements of arrays never grow");

#define CHECK(Call)                                                            \
  do {                                                                         \
    WeftError *Err = (Call);                                                   \
    if (Err)                                                                   \
      return puts(Err->Message), 1;                                            \
  } while (0)

int main(void) {
  const WeftPluginInfo *Weft = weftGetPluginInfo();
  assert(Weft->APIVersion >= 1);
  WeftContextRef Context;
  WeftOption NoDisk = {"cache_dir", ""}, Strict = {"strict", "1"};
  CHECK(Weft->CreateContext(&NoDisk, 1, NULL, NULL, &Context));

  WeftGraphRef Graph;
  WeftError *Refusal = Weft->ParseGraph("\nfunc 1", 7, &Graph);
  assert(Refusal && Refusal->Code == 2 && Refusal->Line == 2);
  Weft->ReleaseError(Refusal);

  /* The row sums of an f32[N, 3]. */
  const DLDataType F32 = {kDLFloat, 32, 1};
  WeftArgument Extents[] = {{.Kind = 6, .Text = "N"},
                            {.Kind = 2, .Integer = 3}};
  WeftArgument Shape = {
      .Kind = 7, .Keyword = "shape", .Integer = 2, .Items = Extents};
  WeftArgument Operands[] = {{0},
                             {.Kind = 2, .Keyword = "axis", .Integer = -1}},
               Sums;
  CHECK(Weft->CreateGraph("sums", &Graph));
  CHECK(Weft->AddInput(Graph, "x", F32, &Shape, 1, &Operands[0]));
  CHECK(Weft->AddOp(Graph, "sum", Operands, 2, &Sums));
  CHECK(Weft->AddOutput(Graph, &Sums));
  WeftFunctionRef Function;
  CHECK(Weft->CreateFunction(Context, Graph, &Strict, 1, &Function));
  Weft->ReleaseGraph(Graph);
  Weft->ReleaseContext(Context);

  float X[] = {1, 2, 3, 4, 5, 6}, Y[2];
  int64_t Sizes[] = {2, 3};
  DLTensor In = {X, {kDLCPU, 0}, 2, F32, Sizes, NULL, 0};
  DLTensor Out = {Y, {kDLCPU, 0}, 1, F32, Sizes, NULL, 0};
  WeftCounters Count = {.StructSize = 56};
  WeftCall Call = {.StructSize = 144,
                   .Inputs = &In,
                   .NumInputs = 1,
                   .Outputs = &Out,
                   .NumOutputs = 1,
                   .Counters = &Count};
  CHECK(Weft->Call(Function, &Call));
  assert(Y[0] == 6 && Y[1] == 15 && Count.BytesWritten == 8);

  char *Report;
  CHECK(Weft->Emit(Function, &Call, "report", &Report));
  const char *Keys[] = {"\"kernels\"", "\"grid\"",         "\"cluster\"",
                        "\"block\"",   "\"shared_bytes\"", "\"barriers\"",
                        "\"tensors\"", "\"outputs\"",      "\"shape\"",
                        "\"strides\"", "\"cuts\""};
  for (size_t I = 0; I < sizeof(Keys) / sizeof(*Keys); ++I)
    assert(strstr(Report, Keys[I]));
  Weft->ReleaseText(Report);
  Weft->ReleaseFunction(Function);
  return 0;
}
