//===- Provider.cpp - Claiming and running the nodes of a session ---------===//
#include "Provider.h"
#include "Region.h"

using namespace weft;
using namespace weft::onnx;

OrtStatus *onnx::guarded(const std::function<void()> &Body) noexcept {
  try {
    Body();
    return nullptr;
  } catch (const std::exception &Cause) {
    // On ORT_EP_FAIL, ONNX Runtime's Python would move the session to the CPU.
    OrtErrorCode Code = ORT_FAIL;
    if (const auto *Own = dynamic_cast<const Failure *>(&Cause))
      if (Own->Code == WeftErrorInvalidArgument ||
          Own->Code == WeftErrorIndexOutOfRange ||
          Own->Code == WeftErrorOverlap)
        Code = ORT_INVALID_ARGUMENT;
    return Ort::GetApi().CreateStatus(Code, Cause.what());
  }
}

void *onnx::memoryOf(const OrtValue *Tensor, bool OnDevice) {
  const OrtEpApi &API = Ort::GetEpApi();
  if (API.MemoryDevice_GetDeviceType(API.Value_GetMemoryDevice(Tensor)) !=
      (OnDevice ? OrtMemoryInfoDeviceType_GPU : OrtMemoryInfoDeviceType_CPU))
    throw Failure("ONNX Runtime has put a tensor on the wrong device",
                  WeftErrorInternal);
  return const_cast<void *>(Ort::ConstValue(Tensor).GetTensorRawData());
}

namespace {
/// The nodes that ONNX Runtime has fused into one.
class Partition : public OrtNodeComputeInfo {
public:
  Partition(Session &Owner, Ort::ConstGraph Body, Ort::ConstNode Fused);

private:
  void compute(OrtKernelContext *Raw);

  Session &Owner;
  Model Copy;
  std::vector<const Variable *> Inputs;
  std::optional<Region> Whole;
  std::vector<DLTensor> Values;
  /// Of each input, in the current run.
  std::vector<Integers> Extents;
};

class Provider : public OrtEp {
public:
  Provider(Device &On, const OrtKernelRegistry *Kernels,
           std::string_view Version, const OrtSessionOptions *Given,
           const OrtLogger *Logger);
  ~Provider() {
    State.Workspace.reset();
    State.On.trim();
  }

private:
  void readOptions(const OrtSessionOptions *Given);
  bool claims(Model &Scratch, Ort::ConstNode N);
  void claimNodes(Ort::ConstGraph G, OrtEpGraphSupportInfo *Claims);

  Session State;
  const OrtKernelRegistry *Kernels;
  /// Release 1.24 names a fused node by the model's path, or else its nodes,
  /// and by a count that starts anew with each graph that it shows. It then
  /// refuses the session if two names are equal.
  bool RepeatsNames, HasCompiled = false;
  /// ONNX Runtime may show a node several times.
  std::set<std::string> Logged;
};
} // namespace

Partition::Partition(Session &Owner, Ort::ConstGraph Body, Ort::ConstNode Fused)
    : OrtNodeComputeInfo{ORT_API_VERSION}, Owner(Owner) {
  std::vector<const Node *> Nodes;
  std::vector<const Variable *> Outputs;
  for (Ort::ConstNode N : Body.GetNodes())
    Nodes.push_back(&Copy.add(N));
  for (Ort::ConstValueInfo Output : Fused.GetOutputs())
    Outputs.push_back(Copy.variable(Output));
  for (Ort::ConstValueInfo Input : Fused.GetInputs()) {
    Inputs.push_back(Copy.variable(Input));
    Extents.push_back(Inputs.back()->Extents.value_or(Integers()));
  }
  Values.resize(Copy.numVariables());
  Whole.emplace(Owner, std::move(Nodes), std::move(Outputs));

  CreateState = [](OrtNodeComputeInfo *, OrtNodeComputeContext *,
                   void **State) -> OrtStatus * {
    *State = nullptr;
    return nullptr;
  };
  ReleaseState = [](OrtNodeComputeInfo *, void *) {};
  Compute = [](OrtNodeComputeInfo *Self, void *, OrtKernelContext *Raw) {
    return guarded([&] { static_cast<Partition *>(Self)->compute(Raw); });
  };
}

/// Weights are inputs too. ONNX Runtime has put them on the device.
void Partition::compute(OrtKernelContext *Raw) {
  Ort::KernelContext Run(Raw);
  std::lock_guard Lock(Owner.Running);
  for (size_t I = 0; I < Inputs.size(); ++I) {
    Ort::ConstValue X = Run.GetInput(I);
    if (!Inputs[I]->Extents)
      Extents[I] = X.GetTensorTypeAndShapeInfo().GetShape();
    Values[Inputs[I]->Index] = {memoryOf(X, /*OnDevice=*/true),
                                Owner.On.Where,
                                int(Extents[I].size()),
                                toDLPack(Inputs[I]->Type),
                                Extents[I].data(),
                                nullptr,
                                0};
  }
  auto Allocate = [&](size_t I, const Integers &Shape) {
    return memoryOf(Run.GetOutput(I, Shape), /*OnDevice=*/true);
  };
  Whole->run(Values, Allocate, Run.GetGPUComputeStream());
}

void Provider::readOptions(const OrtSessionOptions *Given) {
  constexpr std::string_view Prefix = "ep.weftexecutionprovider.";
  OrtKeyValuePairs *Raw;
  Ort::ThrowOnError(Ort::GetApi().GetSessionOptionsConfigEntries(Given, &Raw));
  for (const auto &[Key, Text] : Ort::KeyValuePairs(Raw).GetKeyValuePairs()) {
    if (!Key.starts_with(Prefix))
      continue;
    std::string Name = Key.substr(Prefix.size());
    if (Name != "cuda_graphs" && Name != "strict" && Name != "library_matmul" &&
        Name != "batch_invariant")
      throw Failure("unknown option '" + Name +
                    "'; the options are batch_invariant, cuda_graphs, "
                    "library_matmul and strict");
    if (Text != "0" && Text != "1")
      throw Failure("option '" + Name + "' is 0 or 1, not '" + Text + "'");
    if (Name == "cuda_graphs")
      State.UsesGraphs = Text == "1";
    else
      State.Compile.emplace_back(Name, Text);
  }
  // Each run waits for its report, so no kernel need stop the CUDA context.
  State.Compile.emplace_back("bad_index", "never_trap");
}

bool Provider::claims(Model &Scratch, Ort::ConstNode N) {
  if (!N.GetEpName().empty())
    return false;
  try {
    Scratch.add(N);
    Ort::ConstGraph G = N.GetGraph();
    if (RepeatsNames &&
        (G.GetParentNode() || (HasCompiled && !G.GetModelPath().empty())))
      throw Failure(
          "it is in a subgraph or a function, which needs ONNX Runtime 1.25");
    return true;
  } catch (const std::exception &Cause) {
    std::string Line = "declined " + labelOf(N) + ": " + Cause.what();
    if (Logged.insert(Line).second)
      State.Log(Line);
    return false;
  }
}

/// Nodes can be fused unless a path between two of them leaves the group. A
/// claimed node's level counts how often the paths to it pass a declined node,
/// so each level is such a group.
void Provider::claimNodes(Ort::ConstGraph G, OrtEpGraphSupportInfo *Claims) {
  Model Scratch;
  std::map<size_t, std::vector<const OrtNode *>> Groups;
  std::map<std::string, size_t> LevelOfReaders;
  for (Ort::ConstNode N : G.GetNodes()) {
    size_t Level = 0;
    for (const auto &List : {N.GetInputs(), N.GetImplicitInputs()})
      for (Ort::ConstValueInfo Input : List)
        if (Input)
          Level = std::max(Level, LevelOfReaders[Input.GetName()]);
    // Claimed nodes have odd levels, and declined ones even.
    bool IsClaimed = claims(Scratch, N);
    Level += Level % 2 != IsClaimed;
    if (IsClaimed)
      Groups[Level].push_back(N);
    for (Ort::ConstValueInfo Output : N.GetOutputs())
      if (Output)
        LevelOfReaders[Output.GetName()] = Level;
  }
  for (const auto &[Level, Nodes] : Groups)
    Ort::ThrowOnError(Ort::GetEpApi().EpGraphSupportInfo_AddNodesToFuse(
        Claims, Nodes.data(), Nodes.size(), nullptr));
}

Provider::Provider(Device &On, const OrtKernelRegistry *Kernels,
                   std::string_view Version, const OrtSessionOptions *Given,
                   const OrtLogger *Logger)
    : OrtEp{ORT_API_VERSION}, State{On}, Kernels(Kernels),
      RepeatsNames(Version.starts_with("1.24.")) {
  State.Log = [Logger](const std::string &Message) {
    Ort::Status Ignored(Ort::GetApi().Logger_LogMessage(
        Logger, ORT_LOGGING_LEVEL_INFO, ("Weft " + Message).c_str(), __FILE__,
        __LINE__, ProviderName));
  };
  State.LogsPrograms = Ort::Logger(Logger).GetLoggingSeverityLevel() ==
                       ORT_LOGGING_LEVEL_VERBOSE;
  readOptions(Given);
  // This says at once if the GPU is too old.
  check(State.Kernels.describe(On.Where));

  GetName = [](const OrtEp *) noexcept { return ProviderName; };
  GetKernelRegistry = [](OrtEp *Self,
                         const OrtKernelRegistry **Registry) noexcept {
    return guarded([&] { *Registry = static_cast<Provider *>(Self)->Kernels; });
  };
  GetCapability = [](OrtEp *Self, const OrtGraph *G,
                     OrtEpGraphSupportInfo *Claims) noexcept {
    return guarded([&] {
      static_cast<Provider *>(Self)->claimNodes(Ort::ConstGraph(G), Claims);
    });
  };
  Compile = [](OrtEp *Self, const OrtGraph **Bodies, const OrtNode **Fused,
               size_t Count, OrtNodeComputeInfo **Made, OrtNode **) noexcept {
    return guarded([&] {
      auto &P = *static_cast<Provider *>(Self);
      P.HasCompiled = true;
      for (size_t I = 0; I < Count; ++I)
        Made[I] = new Partition(P.State, Ort::ConstGraph(Bodies[I]),
                                Ort::ConstNode(Fused[I]));
    });
  };
  ReleaseNodeComputeInfos = [](OrtEp *, OrtNodeComputeInfo **Made,
                               size_t Count) noexcept {
    for (size_t I = 0; I < Count; ++I)
      delete static_cast<Partition *>(Made[I]);
  };
}

OrtEp *onnx::createProvider(Device &On, const OrtKernelRegistry *Kernels,
                            std::string_view Version,
                            const OrtSessionOptions *Given,
                            const OrtLogger *Logger) {
  return new Provider(On, Kernels, Version, Given, Logger);
}

void onnx::releaseProvider(OrtEp *Made) {
  delete static_cast<Provider *>(Made);
}
