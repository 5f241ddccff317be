//===- Model.h - The nodes that the provider has claimed ------------------===//
// ONNX Runtime's graphs end with the call that shows them, but tracing waits
// for the first run, so the provider keeps this copy.
#ifndef WEFT_ONNX_MODEL_H
#define WEFT_ONNX_MODEL_H

#include "weft/Embed/Tracing.h"
#include <map>
#include <stdexcept>

struct OrtNode;
struct OrtValueInfo;

namespace weft::onnx {
/// Ends a call from ONNX Runtime, whose own C++ API throws too. It becomes a
/// status, or the reason why a node is declined.
struct Failure : std::runtime_error {
  explicit Failure(const std::string &Message,
                   int Code = WeftErrorInvalidArgument)
      : std::runtime_error(Message), Code(Code) {}
  int Code;
};

inline void check(const Error &Err) {
  if (Err)
    throw Failure(Err.message(), Err.code());
}
template <typename T> T check(Expected<T> Result) {
  check(Result.error());
  return *std::move(Result);
}

/// Types with two elements in a byte. A trace widens them as it reads them.
constexpr DType I4 = DType(kDLInt << 8 | 4), U4 = DType(kDLUInt << 8 | 4);
constexpr bool isPacked(DType Type) { return Type == I4 || Type == U4; }
constexpr bool isFP8(DType Type) {
  return Type == DType::F8E4M3 || Type == DType::F8E5M2;
}
constexpr bool isFloat(DType Type) {
  return isFP8(Type) || toDLPack(Type).code == kDLFloat || Type == DType::BF16;
}

using Integers = std::vector<int64_t>;
int64_t productOf(const Integers &Extents);
/// The \p Count elements at \p Data. A float gives the bits of a double.
Integers decode(DType Type, const void *Data, int64_t Count);

/// A tensor of the graph.
struct Variable {
  size_t Index; ///< Among those of the model.
  std::string Name;
  DType Type;
  /// Only a constant has its extents here, and only a small one its elements.
  std::optional<Integers> Extents, Elements;
};

struct Attribute {
  Integers Numbers; ///< As decode() gives them.
  DType Type = DType::I64;
  std::string Text;
};

struct OpInfo;
struct Node {
  const OpInfo *Info;
  std::string Label; ///< Such as "Add 'sum_1'".
  int Version;       ///< The opset in which its op last changed.
  /// One that is left out is null.
  std::vector<const Variable *> Inputs, Outputs;
  std::map<std::string, Attribute, std::less<>> Attributes;

  const Variable *input(size_t I) const {
    return I < Inputs.size() ? Inputs[I] : nullptr;
  }
  const Variable *output(size_t I) const {
    return I < Outputs.size() ? Outputs[I] : nullptr;
  }
  const Attribute *attribute(std::string_view Name) const;
  /// Without a default, the attribute must be there.
  int64_t integer(std::string_view Name,
                  std::optional<int64_t> Default = {}) const;
  Integers integers(std::string_view Name, Integers Default = {}) const;
  double real(std::string_view Name, double Default) const;
  std::string text(std::string_view Name, const char *Default) const;
};

class Model {
public:
  /// Throws the reason if no row of the op table covers \p From.
  const Node &add(const OrtNode *From);
  /// Throws if Weft has no such type.
  const Variable *variable(const OrtValueInfo *From);
  size_t numVariables() const { return Variables.size(); }

private:
  std::deque<Node> Nodes;
  std::map<std::string, Variable> Variables;
};

/// The Node::Label that \p From would have.
std::string labelOf(const OrtNode *From);
} // namespace weft::onnx

#endif // WEFT_ONNX_MODEL_H
