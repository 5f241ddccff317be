//===- DriverTest.cpp - What Weft asks of the driver and cuBLASLt ---------===//
#include "../../lib/CUDA/Driver.h"
#include "../../lib/CUDA/BlasLt.h"
#include "Crowded.h"
#include "Support/Compiled.h"
#include "Support/Testing.h"
#include "llvm/IR/LLVMContext.h"
#include "llvm/IR/Module.h"
#include "gmock/gmock.h"

#if __has_include(<cudaTypedefs.h>)
#include <cudaTypedefs.h>
// These macros would rename entries of the table.
#undef cuCtxPopCurrent
#undef cuCtxPushCurrent
#undef cuLinkAddData
#undef cuLinkCreate
#undef cuMemAlloc
#undef cuMemFree
#undef cuStreamBeginCapture
#endif
#if __has_include(<cublasLt.h>)
#include <cublasLt.h>
#endif

using namespace weft;

namespace {
/// Whether two signatures are one to the machine.
template <typename... Ours, typename Result, typename... Theirs>
constexpr bool sameSignature(int (*)(Ours...), Result (*)(Theirs...)) {
  return sizeof(Result) == sizeof(int) &&
         ((sizeof(Ours) == sizeof(Theirs) && std::is_scalar_v<Theirs> &&
           !std::is_floating_point_v<Theirs>) &&
          ...);
}

#define CHECK_CONSTANT(Name, Original, Value) EXPECT_EQ(Value, int(Original));

TEST(DriverTest, DeclarationsAgreeWithTheHeader) {
#ifdef CUDA_VERSION
  using namespace cuda;
  WEFT_CUDA_CONSTANTS(CHECK_CONSTANT)
#define CHECK_FUNCTION(Name, Since, ...)                                       \
  EXPECT_LE(Since, Newest);                                                    \
  EXPECT_TRUE(                                                                 \
      sameSignature((int (*)(__VA_ARGS__)){}, PFN_##Name##_v##Since{}))        \
      << #Name;
  int Newest = cuda::Version;
  WEFT_CUDA_FUNCTIONS(CHECK_FUNCTION)
  Newest = 12040;
  WEFT_CUDA_GREEN_FUNCTIONS(CHECK_FUNCTION)
  EXPECT_TRUE(isDefaultStream(CU_STREAM_LEGACY));
  EXPECT_TRUE(isDefaultStream(CU_STREAM_PER_THREAD));
#define CHECK_FIELD(Ours, Field, Theirs, Original)                             \
  EXPECT_EQ(sizeof(cuda::Ours), sizeof(Theirs));                               \
  EXPECT_EQ(offsetof(cuda::Ours, Field), offsetof(Theirs, Original))
  CHECK_FIELD(LaunchAttribute, Value, CUlaunchAttribute, value);
  CHECK_FIELD(LaunchConfig, Block, CUlaunchConfig, blockDimX);
  CHECK_FIELD(LaunchConfig, SharedBytes, CUlaunchConfig, sharedMemBytes);
  CHECK_FIELD(LaunchConfig, Stream, CUlaunchConfig, hStream);
  CHECK_FIELD(LaunchConfig, Attributes, CUlaunchConfig, attrs);
  CHECK_FIELD(LaunchConfig, NumAttributes, CUlaunchConfig, numAttrs);
  CHECK_FIELD(PoolProperties, LocationType, CUmemPoolProps, location.type);
  CHECK_FIELD(PoolProperties, Ordinal, CUmemPoolProps, location.id);
  CHECK_FIELD(Resource, Multiprocessors, CUdevResource, sm.smCount);
#else
  WEFT_REQUIRE_TOOL(false, "cuda.h");
#endif
}

#ifdef CUBLAS_VERSION
TEST(DriverTest, MatmulDeclarationsAgreeWithTheHeader) {
  using namespace blas;
  WEFT_BLAS_CONSTANTS(CHECK_CONSTANT)
#define CHECK_BLAS_FUNCTION(Name, ...)                                         \
  EXPECT_TRUE(sameSignature((int (*)(__VA_ARGS__)){}, decltype(&Name){}))      \
      << #Name;
  WEFT_BLAS_FUNCTIONS(CHECK_BLAS_FUNCTION)
  EXPECT_EQ(sizeof(blas::Heuristic), sizeof(cublasLtMatmulHeuristicResult_t));
  EXPECT_GE(sizeof(blas::Descriptor),
            std::max({sizeof(cublasLtMatmulDescOpaque_t),
                      sizeof(cublasLtMatrixLayoutOpaque_t),
                      sizeof(cublasLtMatmulPreferenceOpaque_t)}));
}
#endif

TEST(DriverTest, AMissingGPUIsAnError) {
  EXPECT_TRUE(
      failsWith(testContext()->gpu(1000).takeError(), ErrorCode::Unsupported));
}

/// A driver whose calls succeed and do nothing, but for those that tests watch.
class FakeDriverTest : public testing::Test {
protected:
  /// A stream that is not a default one is the address of its context.
  struct FakeContext {
    uint64_t Id;
    unsigned Share = 0; ///< The multiprocessors of a green context.
    int Cluster = 16, Ordinal = 0;
  };
  static FakeContext *current() {
    return static_cast<FakeContext *>(Seen->Contexts.back());
  }

  struct Record {
    int Major = 9, Minor = 0, Version = 13000, LoadResult = 0, Capturing = 0;
    bool HasPools = true;
    std::map<int, int> DeviceAttributes;
    FakeContext Primary = {1};
    std::string Calls; ///< Of the functions that manage memory.
    std::vector<cuda::Handle> Contexts = {nullptr};
    std::map<int, int> Attributes;
    cuda::LaunchConfig Config;
    int LaunchAttribute;
    std::vector<uint64_t> Arguments;
    unsigned Spilled = 0, Pushes = 0;
    char *Usage = nullptr;
    std::vector<std::string> Assembled;
  };
  static inline Record *Seen;
  Record Storage;
  cuda::Driver Driver;

  static int succeed() { return 0; }
  static int find(const char *, void **Found, int, uint64_t, int *) {
    *Found = reinterpret_cast<void *>(succeed);
    return 0;
  }

  void SetUp() override {
    Seen = &Storage;
    Driver = cantFail(cuda::Driver::open(find));
    Driver.cuDeviceGetAttribute = [](int *Value, int Which, int) {
      *Value = Seen->DeviceAttributes.contains(Which)
                   ? Seen->DeviceAttributes[Which]
               : Which == cuda::Major       ? Seen->Major
               : Which == cuda::Minor       ? Seen->Minor
               : Which == cuda::HasPools    ? Seen->HasPools
               : Which == cuda::SharedPerSM ? 228 * 1024
                                            : 1;
      return 0;
    };
    Driver.cuDriverGetVersion = [](int *Version) {
      return *Version = Seen->Version, 0;
    };
    Driver.cuCtxGetDevice = [](int *Ordinal) {
      return current() ? *Ordinal = current()->Ordinal, 0 : 201;
    };
    Driver.cuCtxGetId = [](void *Of, uint64_t *Id) {
      return *Id = static_cast<FakeContext *>(Of)->Id, 0;
    };
    Driver.cuStreamGetCtx = [](void *Queue, void **Owner) {
      return *Owner = Queue, 0;
    };
    Driver.cuStreamGetGreenCtx = [](void *, void **Green) {
      return *Green = current()->Share ? current() : nullptr, 0;
    };
    Driver.cuCtxGetDevResource = [](void *Of, cuda::Resource *Share, int) {
      return Share->Multiprocessors = static_cast<FakeContext *>(Of)->Share, 0;
    };
    Driver.cuStreamIsCapturing = [](void *, int *Status) {
      return *Status = Seen->Capturing, 0;
    };
    Driver.cuOccupancyMaxPotentialClusterSize =
        [](int *Blocks, void *, const cuda::LaunchConfig *Config) {
          return Seen->Config = *Config, *Blocks = current()->Cluster, 0;
        };
    Driver.cuDevicePrimaryCtxRetain = [](void **Made, int) {
      return *Made = &Seen->Primary, 0;
    };
    Driver.cuCtxGetCurrent = [](void **Top) {
      return *Top = Seen->Contexts.back(), 0;
    };
    Driver.cuCtxPushCurrent = [](void *New) {
      return ++Seen->Pushes, Seen->Contexts.push_back(New), 0;
    };
    Driver.cuCtxPopCurrent = [](void **) {
      return Seen->Contexts.pop_back(), 0;
    };
    Driver.cuLibraryLoadData = [](void **, const void *, int *, void **,
                                  unsigned, int *, void **,
                                  unsigned) { return Seen->LoadResult; };
    Driver.cuFuncSetAttribute = [](void *, int Which, int Value) {
      return Seen->Attributes[Which] = Value, 0;
    };
    Driver.cuLaunchKernelEx = [](const cuda::LaunchConfig *Config, void *,
                                 void **, void **Extra) {
      EXPECT_EQ(current(), &Seen->Primary);
      Seen->Config = *Config;
      Seen->LaunchAttribute =
          Config->NumAttributes ? Config->Attributes->Id : 0;
      Seen->Arguments = ArrayRef(static_cast<uint64_t *>(Extra[1]),
                                 *static_cast<size_t *>(Extra[3]) / 8);
      return 0;
    };
  }
};

TEST_F(FakeDriverTest, OldDriversAndCardsAreErrors) {
  auto Lacking = [](const char *Name, void **Found, int, uint64_t, int *) {
    return StringRef(Name) == "cuLaunchKernelEx"
               ? 0
               : find(Name, Found, 0, 0, nullptr);
  };
  for (cuda::Driver::Finder *Old : {+Lacking, decltype(+Lacking)()})
    EXPECT_TRUE(failsWith(cuda::Driver::open(Old).takeError(),
                          ErrorCode::Unsupported, "too old"));
  Seen->LoadResult = cuda::UnsupportedPTX;
  EXPECT_TRUE(failsWith(Driver.openDevice(0).takeError(),
                        ErrorCode::Unsupported, "too old"));
  Seen->Major = 7;
  EXPECT_TRUE(failsWith(Driver.openDevice(0).takeError(),
                        ErrorCode::Unsupported,
                        "is sm_70, and Weft needs sm_80"));
}

TEST_F(FakeDriverTest, LaunchesAsTheKernelAsksAndRestoresTheContext) {
  std::unique_ptr<Device> On = cantFail(Driver.openDevice(0));
  Seen->Attributes.clear();
  for (bool Large : {false, true}) {
    KernelInfo Info = {"k", 256, Large ? 16U : 8U, 48U * 1024 + Large, Large};
    std::unique_ptr<LoadedKernel> K = cantFail(On->load("", Info));
    EXPECT_EQ(Seen->Attributes[cuda::LargeClusters], Large);
    EXPECT_EQ(Seen->Attributes[cuda::MaxShared], Large ? 48 * 1024 + 1 : 0);
    EXPECT_TRUE(succeeds(On->enter(
        false, [&](void *) { return K->launch({32, {5, 6, 7}, {}, &Info}); })));
    EXPECT_THAT(Seen->Config.Grid, testing::ElementsAre(32, 1, 1));
    EXPECT_THAT(Seen->Config.Block, testing::ElementsAre(256, 1, 1));
    EXPECT_EQ(Seen->Config.SharedBytes, Info.SharedBytes);
    EXPECT_EQ(Seen->Config.Stream, &Info);
    EXPECT_EQ(Seen->LaunchAttribute, Large ? cuda::EarlyLaunch : 0);
    EXPECT_THAT(Seen->Arguments, testing::ElementsAre(5, 6, 7));
    EXPECT_THAT(Seen->Contexts, testing::ElementsAre(nullptr));
  }
}

TEST_F(FakeDriverTest, TheContextSaysWhatFits) {
  EXPECT_EQ(cantFail(Driver.openDevice(0))->target().MaxCluster, 16U);
  // The question is about a block that fills a multiprocessor.
  EXPECT_EQ(Seen->Config.Block[0], 1024U);
  EXPECT_EQ(Seen->Config.SharedBytes, 227 * 1024U);
  Seen->Primary.Cluster = 8;
  EXPECT_EQ(cantFail(Driver.openDevice(0))->target().MaxCluster, 8U);
  FakeContext Green = {2, /*Share=*/16, /*Cluster=*/4};
  Target T = cantFail(Driver.openDevice(0, &Green))->target();
  EXPECT_EQ(T.MaxCluster, 4U);
  EXPECT_EQ(T.Multiprocessors, 16U);
}

TEST_F(FakeDriverTest, RatesFollowTheDevicesAttributes) {
  // These describe an H100, which has the architecture of the faster H200.
  Seen->DeviceAttributes = {{cuda::Multiprocessors, 132},
                            {cuda::ClockKHz, 1'980'000},
                            {cuda::MemoryKHz, 2'619'000},
                            {cuda::BusBits, 5120},
                            {cuda::Integrated, 0}};
  Target Whole = cantFail(Driver.openDevice(0))->target();
  EXPECT_NEAR(Whole.Card.DRAMBytes, 2970, 5);
  EXPECT_EQ(Whole.Card.WarpInstructions, Target().Card.WarpInstructions);
  FakeContext Green = {2, /*Share=*/16};
  Target Part = cantFail(Driver.openDevice(0, &Green))->target();
  EXPECT_EQ(Part.share(Part.Card.DRAMBytes), Whole.share(Whole.Card.DRAMBytes));
  // A driver that does not tell leaves the rates of the usual card.
  Seen->DeviceAttributes[cuda::MemoryKHz] = 0;
  Seen->Major = 8;
  Seen->Minor = 9;
  EXPECT_EQ(cantFail(Driver.openDevice(0))->target().Card.DRAMBytes,
            cantFail(Target::get("sm_89")).Card.DRAMBytes);
}

TEST_F(FakeDriverTest, TheOldestDriverGetsNothingThatNeedsPTX81) {
  Seen->Version = 12000;
  EXPECT_EQ(cantFail(Driver.openDevice(0))->target().MaxCluster, 1U);
  Seen->Major = 8;
  Seen->Minor = 9;
  EXPECT_EQ(cantFail(Driver.openDevice(0))->target().SM, 86U);
  Seen->Version = 12010;
  EXPECT_EQ(cantFail(Driver.openDevice(0))->target().SM, 89U);
}

TEST_F(FakeDriverTest, AStreamBelongsToOneContext) {
  FakeContext Green = {2, /*Share=*/16}, Foreign = {.Id = 3, .Ordinal = 1};
  std::unique_ptr<Device> Whole = cantFail(Driver.openDevice(0)),
                          Part = cantFail(Driver.openDevice(0, &Green));
  auto Owners = [&](Stream Queue) {
    return std::string(Whole->owns(Queue) ? "whole" : "") +
           (Part->owns(Queue) ? "part" : "");
  };
  for (FakeContext *Current : {&Seen->Primary, &Green, &Foreign, {}}) {
    Seen->Contexts = {Current};
    EXPECT_EQ(Owners(nullptr), Current == &Green ? "part" : "whole");
    EXPECT_EQ(Owners(&Seen->Primary), "whole");
    EXPECT_EQ(Owners(&Green), "part");
    EXPECT_EQ(Owners(&Foreign), "");
  }
  EXPECT_TRUE(failsWith(Driver.openDevice(0, &Foreign).takeError(),
                        ErrorCode::InvalidArgument, "not on the GPU"));
  // The host destroys its context, and the next one gets the same handle.
  Green.Id = 4;
  EXPECT_EQ(Owners(&Green), "");
}

TEST_F(FakeDriverTest, ReleasingTouchesNoContextThatMayBeGone) {
  FakeContext Green = {2, /*Share=*/16};
  std::unique_ptr<Device> On = cantFail(Driver.openDevice(0, &Green));
  std::unique_ptr<LoadedKernel> K = cantFail(On->load("", {}));
  Seen->Pushes = 0;
  K.reset();
  On.reset();
  EXPECT_EQ(Seen->Pushes, 0U);
}

TEST_F(FakeDriverTest, PoolsAreUsedOnlyWhereThereAreAny) {
  Driver.cuMemAlloc = [](void **, size_t) {
    return Seen->Calls += "alloc ", 0;
  };
  Driver.cuMemFree = [](void *) { return Seen->Calls += "free ", 0; };
  Driver.cuStreamSynchronize = [](void *) { return Seen->Calls += "wait ", 0; };
  Driver.cuMemPoolCreate = [](void **, const cuda::PoolProperties *) {
    return Seen->Calls += "pool ", 0;
  };
  for (bool HasPools : {true, false}) {
    Seen->HasPools = HasPools;
    Seen->Calls.clear();
    std::unique_ptr<Device> On = cantFail(Driver.openDevice(0));
    On->freeAsync(cantFail(On->allocateAsync(8, nullptr)), nullptr);
    EXPECT_EQ(Seen->Calls, HasPools ? "pool " : "alloc wait free ");
  }
  Seen->Capturing = 1;
  EXPECT_TRUE(failsWith(
      cantFail(Driver.openDevice(0))->allocateAsync(8, nullptr).takeError(),
      ErrorCode::Unsupported, "must be given its workspace"));
}

TEST_F(FakeDriverTest, ACaptureIsOneGraphThatEachReplayLaunches) {
  Driver.cuStreamCreate = [](void **Made, unsigned) {
    return *Made = &Seen->Calls, 0;
  };
  Driver.cuStreamBeginCapture = [](void *, int) {
    return Seen->Calls += "begin ", 0;
  };
  Driver.cuStreamEndCapture = [](void *, void **) {
    return Seen->Calls += "end ", 0;
  };
  Driver.cuGraphInstantiateWithFlags = [](void **Made, void *, uint64_t) {
    return *Made = Seen, 0;
  };
  Driver.cuGraphLaunch = [](void *Runnable, void *) {
    EXPECT_EQ(Runnable, Seen);
    EXPECT_EQ(current(), &Seen->Primary);
    return Seen->Calls += "launch ", 0;
  };
  Driver.cuGraphExecDestroy = [](void *) {
    return Seen->Calls += "destroy ", 0;
  };
  std::unique_ptr<Device> On = cantFail(Driver.openDevice(0));
  std::unique_ptr<Capture> Step = cantFail(On->capture([](Stream Queue) {
    EXPECT_EQ(Queue, &Seen->Calls);
    Seen->Calls += "work ";
    return Error::success();
  }));
  for (int I = 0; I < 2; ++I)
    EXPECT_TRUE(succeeds(Step->replay(nullptr)));
  Step.reset();
  EXPECT_EQ(Seen->Calls, "begin work end launch launch destroy ");

  // Work that fails must not leave its stream capturing.
  Seen->Calls.clear();
  auto Fail = [](Stream) { return makeError(ErrorCode::IO, "no"); };
  EXPECT_TRUE(failsWith(On->capture(Fail).takeError(), ErrorCode::IO));
  EXPECT_EQ(Seen->Calls, "begin end ");
}

TEST_F(FakeDriverTest, APlanCallsTheLibraryOnlyWhereThereIsOne) {
  std::unique_ptr<Device> On = cantFail(Driver.openDevice(0));
  Function F(testContext(), parsed(program("a: f32[512, 512]", "return a @ a")),
             {.LibraryMatmul = true});
  for (Device *Where :
       {On.get(), &cantFail(testContext()->simulator("sm_90"))}) {
    Compilation C = cantFail(F.inspect(*Where, SymbolValues()));
    EXPECT_EQ(C.launchPlan().Kernels.empty(), Where->hasMatmul());
  }
}

TEST_F(FakeDriverTest, ABadIndexTrapsOnlyIfNothingElseWouldTell) {
  std::unique_ptr<Device> On = cantFail(Driver.openDevice(0));
  const std::string Label = "f";
  auto Traps = [&](StringRef Result, BadIndexOptions::ActionTy Action) {
    Module M = parsed(program("x: f32[4], i: i32[2]", Result));
    uint64_t Tag = BadIndexPolicy(M.Function, Action, &Label)
                       .tagFor(*On, nullptr, /*Intercepted=*/false);
    EXPECT_TRUE(failsWith(errorOfTag(Tag), ErrorCode::IndexOutOfRange, "'f'"));
    return Tag % 2 == 1;
  };
  StringRef Read = "return x[i]", Write = "return index_put(x, [i], 1)";
  for (int Capturing : {0, 1}) {
    Seen->Capturing = Capturing;
    EXPECT_FALSE(Traps(Read, BadIndexOptions::Report));
    EXPECT_EQ(Traps(Write, BadIndexOptions::Report), Capturing == 1);
    EXPECT_FALSE(Traps(Write, BadIndexOptions::NeverTrap));
    EXPECT_FALSE(Traps(Read, BadIndexOptions::NaNOrTrap));
    EXPECT_TRUE(Traps(Write, BadIndexOptions::NaNOrTrap));
    EXPECT_TRUE(Traps(Read, BadIndexOptions::Trap));
  }
}

TEST(DriverTest, AMatmulLibraryThatCannotStartHidesNoOther) {
  static int Started;
  auto Open = [](const char *Name, int) -> void * {
    return const_cast<char *>(Name);
  };
  auto Find = [](void *File, const char *) {
    int (*Fails)() = [] { return 1; };
    int (*Starts)(void **) = [](void **Made) {
      return *Made = nullptr, ++Started, 0;
    };
    return StringRef(static_cast<char *>(File)).ends_with("13")
               ? reinterpret_cast<void *>(Fails)
               : reinterpret_cast<void *>(Starts);
  };
  Started = 0;
  EXPECT_NE(blas::Library::open(Open, Find), nullptr);
  EXPECT_EQ(Started, 1);
}

TEST_F(FakeDriverTest, LimitOnRegistersIsLiftedIfManySpill) {
  Driver.cuLinkCreate = [](unsigned Count, int *Options, void **Values,
                           void **) {
    Seen->Usage = static_cast<char *>(
        Values[std::find(Options, Options + Count, cuda::InfoLog) - Options]);
    return 0;
  };
  Driver.cuLinkAddData = [](void *, int, void *PTX, size_t, const char *,
                            unsigned, int *, void **) {
    // As in the driver, a text that is in its cache gets no report, and a
    // function that the kernel calls comes first.
    bool Cached = llvm::is_contained(Seen->Assembled, static_cast<char *>(PTX));
    Seen->Assembled.push_back(static_cast<char *>(PTX));
    std::snprintf(
        Seen->Usage, 200,
        Cached ? "info    : %u bytes gmem"
               : "    0 bytes stack frame, 0 bytes spill stores, 0 bytes spill "
                 "loads\n"
                 "    8 bytes stack frame, %u bytes spill stores, 4 bytes "
                 "spill loads",
        Seen->Spilled);
    return 0;
  };
  Driver.cuLinkComplete = [](void *, void **Cubin, size_t *Bytes) {
    return *Cubin = Seen->Usage, *Bytes = 1, 0;
  };
  for (auto [Blocks, Spilled, Tries] : {std::tuple("8", 16u, 1u),
                                        {"8", 20u, 2u},
                                        {"2", 64u, 1u},
                                        {"2", 68u, 2u}}) {
    auto [Before, After] = Crowded.split("min_blocks(8)");
    Compilation C = cantFail(
        tryCompile((Before + "min_blocks(" + Blocks + ")" + After).str()));
    Seen->Spilled = Spilled;
    Seen->Assembled.clear();
    for (unsigned Total : {Tries, 2 * Tries + 1}) {
      llvm::LLVMContext Context;
      cantFail(cantFail(Driver.openDevice(0))
                   ->compile(*cantFail(C.buildKernel(0, Context)), {}));
      ASSERT_EQ(Seen->Assembled.size(), Total);
      EXPECT_EQ(StringRef(Seen->Assembled.back()).contains("\n.minnctapersm "),
                Tries == 1);
    }
  }
}
} // namespace
