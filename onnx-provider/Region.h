//===- Region.h - Nodes that run as one Weft function ---------------------===//
#ifndef WEFT_ONNX_REGION_H
#define WEFT_ONNX_REGION_H

#include "Device.h"
#include "Tracer.h"
#include <list>
#include <set>

namespace weft::onnx {
/// What the regions of one session share.
struct Session {
  Device &On;
  std::function<void(const std::string &)> Log;
  Options Compile = {};
  bool UsesGraphs = true, LogsPrograms = false;
  /// A GPU reports an index out of range to whoever next uses the context. So
  /// each session has its own, and its runs take turns.
  Context Kernels = {};
  std::mutex Running = {};
  std::shared_ptr<void> Workspace = {};
  size_t WorkspaceBytes = 0;
};

/// A region is traced for the sizes of its first run. An extent that then
/// changes becomes a symbol, unless it is 0 or 1.
///
/// Some nodes need the elements of a tensor to be traced, such as the shape of
/// a Reshape. If those do not follow from sizes and constants, each run reads
/// them from the device, and they count as sizes do. If the region computes
/// them itself, it is cut in two before that node.
class Region {
public:
  Region(Session &Owner, std::vector<const Node *> Nodes,
         std::vector<const Variable *> Outputs);

  /// Gives the memory for an output.
  using Allocator =
      std::function<void *(size_t Output, const Integers &Extents)>;
  /// \p Values has the inputs, at their Variable::Index. It waits for the
  /// outputs. The caller holds Session::Running.
  void run(std::vector<DLTensor> &Values, const Allocator &Allocate,
           void *Stream);

private:
  /// What decides the translation of a run.
  struct Key {
    /// For each output, the input whose memory it has, if any has one.
    Integers Aliases;
    /// The ranks, and whatever else cannot be symbolic.
    Integers Fixed;
    /// The extents of the inputs, and the integers that were read.
    Integers Sizes;
  };
  /// Runs that had the same sizes and addresses.
  struct Replay {
    Integers Signature;
    unsigned Runs = 0;
    std::optional<Capture> Captured = {};
  };
  struct Trace {
    Key Seen;
    /// For each of Key::Sizes, the first that has its symbol; or -1.
    Integers Symbols;
    Function Callee;
    std::vector<std::string> Names = {};
    std::list<Replay> Replays = {};

    bool isStatic() const;
    bool admits(const Key &K) const;
    std::vector<WeftSize> bind(const Key &K) const;
  };
  /// The tensors of one run.
  struct Run {
    Key K;
    std::vector<DLTensor> Inputs, Outputs;
    void *Stream;
    std::deque<Array> Owned = {};
  };

  Run begin(const std::vector<DLTensor> &Values, void *Stream) const;
  Integers chooseSymbols(const Key &K) const;
  Trace trace(const Key &K, const Integers &Symbols, Integers &Hints) const;
  Expected<Function::Plan> prepare(const Trace &T, const Run &R) const;
  std::pair<Trace *, Function::Plan> select(const Run &R);
  void launch(Trace &T, const Run &R, size_t WorkspaceBytes);
  void runWhole(const std::vector<DLTensor> &Values, const Allocator &Allocate,
                void *Stream);
  void cutBefore(const Node *Reader);

  Session &Owner;
  std::vector<const Node *> Nodes;
  std::vector<const Variable *> Inputs, Outputs;
  /// The inputs whose elements each run reads.
  std::set<const Variable *> Read;
  /// The static ones come first, and then the newest.
  std::list<Trace> Traces;
  /// Once it is cut.
  std::unique_ptr<Region> First, Second;
};
} // namespace weft::onnx

#endif // WEFT_ONNX_REGION_H
