//===- Model.cpp - Reading and vetting ONNX Runtime's nodes ---------------===//
#include "OpTable.h"
#include <bit>
#include <numeric>
#include <onnxruntime_cxx_api.h>
#include <sstream>

using namespace weft;
using namespace weft::onnx;

int64_t onnx::productOf(const Integers &Extents) {
  return std::accumulate(Extents.begin(), Extents.end(), int64_t(1),
                         std::multiplies<>());
}

template <typename T>
static Integers decodeAs(const void *Data, int64_t Count) {
  Integers Numbers;
  for (const T &X : Span<T>::of(static_cast<const T *>(Data), Count))
    if constexpr (std::is_integral_v<T>)
      Numbers.push_back(X);
    else if constexpr (std::is_floating_point_v<T>)
      Numbers.push_back(std::bit_cast<int64_t>(double(X)));
    else
      Numbers.push_back(std::bit_cast<int64_t>(double(X.ToFloat())));
  return Numbers;
}

static constexpr struct {
  ONNXTensorElementDataType Code;
  DType Type;
  Integers (*Decode)(const void *, int64_t);
} Types[] = {
#define WEFT_TYPE(Name, Type, ...)                                             \
  {ONNX_TENSOR_ELEMENT_DATA_TYPE_##Name, Type, __VA_ARGS__}
    WEFT_TYPE(BOOL, DType::Bool, decodeAs<uint8_t>),
    WEFT_TYPE(INT8, DType::I8, decodeAs<int8_t>),
    WEFT_TYPE(INT16, DType::I16, decodeAs<int16_t>),
    WEFT_TYPE(INT32, DType::I32, decodeAs<int32_t>),
    WEFT_TYPE(INT64, DType::I64, decodeAs<int64_t>),
    WEFT_TYPE(UINT8, DType::U8, decodeAs<uint8_t>),
    WEFT_TYPE(UINT16, DType::U16, decodeAs<uint16_t>),
    WEFT_TYPE(UINT32, DType::U32, decodeAs<uint32_t>),
    WEFT_TYPE(UINT64, DType::U64, decodeAs<uint64_t>),
    WEFT_TYPE(FLOAT16, DType::F16, decodeAs<Ort::Float16_t>),
    WEFT_TYPE(BFLOAT16, DType::BF16, decodeAs<Ort::BFloat16_t>),
    WEFT_TYPE(FLOAT, DType::F32, decodeAs<float>),
    WEFT_TYPE(DOUBLE, DType::F64, decodeAs<double>),
    WEFT_TYPE(FLOAT8E4M3FN, DType::F8E4M3, nullptr),
    WEFT_TYPE(FLOAT8E5M2, DType::F8E5M2, nullptr),
    WEFT_TYPE(INT4, I4, nullptr),
    WEFT_TYPE(UINT4, U4, nullptr)
#undef WEFT_TYPE
};

Integers onnx::decode(DType Type, const void *Data, int64_t Count) {
  for (const auto &Row : Types)
    if (Row.Type == Type && Row.Decode)
      return Row.Decode(Data, Count);
  throw Failure("the host cannot read floats of 8 bits or integers of 4");
}

static DType typeOf(ONNXTensorElementDataType Code, const std::string &Name) {
  for (const auto &Row : Types)
    if (Row.Code == Code)
      return Row.Type;
  throw Failure("'" + Name + "' has ONNX's element type " +
                std::to_string(Code) + ", which Weft lacks");
}

const Variable *Model::variable(const OrtValueInfo *From) {
  // Windows and heads add axes, and a tensor of Weft has at most 16.
  constexpr size_t MaxRank = 8;
  // Shapes, axes and pads have no more elements than this.
  constexpr int64_t SmallConstant = 64;
  if (!From)
    return nullptr;
  Ort::ConstValueInfo Info(From);
  std::string Name = Info.GetName();
  if (auto Known = Variables.find(Name); Known != Variables.end())
    return &Known->second;

  Ort::ConstTypeInfo Type = Info.TypeInfo();
  if (!Type || Type.GetONNXType() != ONNX_TYPE_TENSOR)
    throw Failure("'" + Name + "' is not known to be a tensor");
  auto Tensor = Type.GetTensorTypeAndShapeInfo();
  Variable V{Variables.size(), Name, typeOf(Tensor.GetElementType(), Name)};
  if (Tensor.GetDimensionsCount() > MaxRank)
    throw Failure("'" + Name + "' has more than 8 axes");
  if (Info.IsConstantInitializer() && Tensor.HasShape()) {
    V.Extents = Tensor.GetShape();
    int64_t Count = productOf(*V.Extents);
    if (Count <= SmallConstant && !isFP8(V.Type) && !isPacked(V.Type)) {
      Ort::ConstValue Contents(nullptr);
      Ort::ThrowOnError(Info.GetInitializer(Contents));
      V.Elements = decode(V.Type, Contents.GetTensorRawData(), Count);
    }
  }
  return &Variables.emplace(Name, std::move(V)).first->second;
}

static Attribute readAttribute(Ort::ConstOpAttr From) {
  Attribute A;
  switch (From.GetType()) {
  case ORT_OP_ATTR_INT:
    Ort::ThrowOnError(From.GetValue(A.Numbers.emplace_back()));
    A.Text = std::to_string(A.Numbers[0]);
    return A;
  case ORT_OP_ATTR_INTS:
    Ort::ThrowOnError(From.GetValueArray(A.Numbers));
    return A;
  case ORT_OP_ATTR_FLOAT: {
    float Real;
    Ort::ThrowOnError(From.GetValue(Real));
    return {decode(DType::F32, &Real, 1), DType::F32};
  }
  case ORT_OP_ATTR_STRING:
    Ort::ThrowOnError(From.GetValue(A.Text));
    return A;
  case ORT_OP_ATTR_TENSOR: {
    Ort::Value Contents;
    Ort::ThrowOnError(From.GetTensorAttributeAsOrtValue(Contents));
    auto Info = Contents.GetTensorTypeAndShapeInfo();
    DType Type = typeOf(Info.GetElementType(), From.GetName());
    return {decode(Type, Contents.GetTensorRawData(), Info.GetElementCount()),
            Type};
  }
  default:
    throw Failure("the attribute '" + From.GetName() +
                  "' is of an unknown kind");
  }
}

/// Throws unless OpInfo::Attributes lists \p Name with this value.
static void vetAttribute(const OpInfo &Info, const std::string &Name,
                         const Attribute &A) {
  std::istringstream Entries(Info.Attributes);
  for (std::string Entry; Entries >> Entry;) {
    if (Entry == Name)
      return;
    if (!Entry.starts_with(Name + "="))
      continue;
    std::string Choices = Entry.substr(Name.size() + 1);
    if (("|" + Choices + "|").find("|" + A.Text + "|") != std::string::npos)
      return;
    throw Failure("'" + Name + "' is " + A.Text + ", and Weft has only " +
                  Choices);
  }
  throw Failure("Weft lacks the attribute '" + Name + "'");
}

static const OpInfo &findOp(Ort::ConstNode From) {
  std::string Name = From.GetOperatorType(), Domain = From.GetDomain();
  if (!Domain.empty() && Domain != "ai.onnx")
    Name = Domain + "." + Name;
  else
    for (const Ort::OperatorSet &Set : From.GetGraph().GetOperatorSets())
      if (Set.domain.empty() && Set.version < OldestOpset)
        throw Failure("the model's opset is " + std::to_string(Set.version) +
                      ", and Weft starts at " + std::to_string(OldestOpset));
  if (From.GetSinceVersion() > NewestOpset)
    throw Failure("the op has changed since opset " +
                  std::to_string(NewestOpset));
  for (Span<OpInfo> Section :
       {elementwiseOps(), shapeOps(), indexingOps(), reductionOps(),
        productOps(), quantizedOps(), imageOps()})
    for (const OpInfo &Info : Section)
      if (Name == Info.Name)
        return Info;
  throw Failure("Weft has no translation of " + Name);
}

std::string onnx::labelOf(const OrtNode *From) {
  Ort::ConstNode N(From);
  std::string Name = N.GetName();
  for (Ort::ConstValueInfo Output : N.GetOutputs())
    if (Name.empty() && Output)
      Name = Output.GetName();
  return N.GetOperatorType() + " '" + Name + "'";
}

const Node &Model::add(const OrtNode *From) {
  Ort::ConstNode Source(From);
  Node N{&findOp(Source), labelOf(From), Source.GetSinceVersion()};
  for (Ort::ConstValueInfo Input : Source.GetInputs())
    N.Inputs.push_back(variable(Input));
  for (Ort::ConstValueInfo Output : Source.GetOutputs())
    N.Outputs.push_back(variable(Output));
  for (const auto *List : {&N.Inputs, &N.Outputs})
    for (const Variable *V : *List)
      if (V && isPacked(V->Type) && !(N.Info->ReadsPacked && List == &N.Inputs))
        throw Failure("'" + V->Name + "' has elements of 4 bits");
  for (Ort::ConstOpAttr Given : Source.GetAttributes()) {
    std::string Name = Given.GetName();
    vetAttribute(*N.Info, Name, N.Attributes[Name] = readAttribute(Given));
  }
  if (const char *Reason = N.Info->Declines ? N.Info->Declines(N) : nullptr)
    throw Failure(Reason);
  return Nodes.emplace_back(std::move(N));
}

const Attribute *Node::attribute(std::string_view Name) const {
  auto Found = Attributes.find(Name);
  return Found == Attributes.end() ? nullptr : &Found->second;
}

int64_t Node::integer(std::string_view Name,
                      std::optional<int64_t> Default) const {
  const Attribute *A = attribute(Name);
  if (!A && !Default)
    throw Failure("the attribute '" + std::string(Name) + "' is missing");
  return A ? A->Numbers.at(0) : *Default;
}

Integers Node::integers(std::string_view Name, Integers Default) const {
  const Attribute *A = attribute(Name);
  return A ? A->Numbers : Default;
}

double Node::real(std::string_view Name, double Default) const {
  const Attribute *A = attribute(Name);
  return A ? std::bit_cast<double>(A->Numbers.at(0)) : Default;
}

std::string Node::text(std::string_view Name, const char *Default) const {
  const Attribute *A = attribute(Name);
  return A ? A->Text : Default;
}
