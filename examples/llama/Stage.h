//===- Stage.h - A traced function that is bound to its tensors -----------===//
#ifndef WEFT_EXAMPLES_LLAMA_STAGE_H
#define WEFT_EXAMPLES_LLAMA_STAGE_H

#include "Weights.h"

namespace llama {
/// A graph that remembers which array stands behind each input and output. The
/// model's code can thus name its weights where it uses them, and a call needs
/// no arguments. Stages with equal graphs share one compilation.
class Stage {
public:
  explicit Stage(const char *Name) : Traced(Name) {}

  /// The input that reads \p From. Names that repeat get a number.
  weft::Tensor read(std::string Name, const weft::Array &From) {
    if (int Earlier = Uses[Name]++)
      Name += "_" + std::to_string(Earlier);
    Inputs.push_back(From);
    return Traced.input(Name.c_str(), weft::fromDLPack(From.dtype),
                        weft::Value(From.extents()).items());
  }
  /// Adds an output. For an `update`, \p To is the array that it overwrites.
  void write(const weft::Array &To, const weft::Tensor &Result) {
    Outputs.push_back(To);
    Traced.output(Result);
  }

  /// Returns the bytes of workspace that a call needs.
  size_t compile(const weft::Context &Owner) {
    Compiled = check(Traced.compile(Owner));
    return check(Compiled->prepare({views(Inputs), views(Outputs)}))
        .WorkspaceBytes;
  }
  weft::Error enqueue(const weft::Array &Workspace, void *Stream) const {
    std::vector<DLTensor> In = views(Inputs), Out = views(Outputs);
    weft::Call C(In, Out, Stream);
    C.Workspace = Workspace.data;
    C.WorkspaceBytes = Workspace.bytes();
    return Compiled->call(C);
  }

private:
  weft::Graph Traced;
  std::map<std::string, int> Uses;
  std::vector<weft::Array> Inputs, Outputs;
  std::optional<weft::Function> Compiled;
};
} // namespace llama

#endif // WEFT_EXAMPLES_LLAMA_STAGE_H
