//===- QuantizedOps.cpp - Quantisation, and products of its results -------===//
#include "OpTable.h"

using namespace weft;
using namespace weft::onnx;

/// A scale or a zero point in a shape that broadcasts to input 0. It is one
/// number, one for each position on an axis, or one for each block of them.
static Tensor parameter(Tracer &T, size_t I) {
  Shape Extents = T.shape(T[0]);
  if (T.equal(productOf(T.shape(T[I])), 1))
    return reshape(T[I], Shape());
  size_t Rank = Extents.size(), Axis = axisIn(T->integer("axis", 1), Rank);
  int64_t Block = T->integer("block_size", 0);
  if (!Block)
    return along(T[I], Axis, Rank);
  return slice(repeat(T[I], Block, Axis), Integers(Rank, 0), Integers(Rank, 1),
               Extents);
}

static Tensor asF32(const Tensor &X) { return astype(X, DType::F32); }

/// Casts from floats saturate an integer.
static Value quantize(Tracer &T) {
  DType Type = T->output(0)->Type, Precision = T[1].dtype();
  if (!isFloat(Precision))
    Precision = DType::F64;
  Tensor Y =
      widen(astype(T[0], Precision) / astype(parameter(T, 1), Precision));
  if (!isFP8(Type))
    Y = rint(Y);
  return saturate(T, T.has(2) ? Y + asF32(parameter(T, 2)) : Y, Type);
}

static Value dequantize(Tracer &T) {
  Tensor X = asF32(T[0]);
  return (T.has(2) ? X - asF32(parameter(T, 2)) : X) * widen(parameter(T, 1));
}

static Value dynamicQuantize(Tracer &T) {
  Tensor Least = minimum(min(T[0]), 0), Spread = maximum(max(T[0]), 0) - Least;
  Tensor Scale = where(Spread == 0, 1, Spread / 255);
  Tensor Zero = rint(clip(-Least / Scale, 0, 255));
  return {rint(T[0] / Scale) + Zero, Scale, Zero};
}

/// A vector among the parameters of a left operand is one for each row.
static Tensor perRow(Tracer &T, size_t I) {
  Shape Extents = T.shape(T[I]);
  return Extents.size() == 1 && !T.equal(Extents[0], 1) ? expandDims(T[I], 1)
                                                        : T[I];
}

static Tensor centered(const Tensor &X, const Value &Zero) {
  return astype(X, DType::I32) - astype(Zero, DType::I32);
}

/// The tensor cores take i8, so u8 moves down by 128, and its zero point too.
static std::pair<Tensor, Tensor> asSigned(const Tensor &X, const Tensor &Zero) {
  int64_t Shift = X.dtype() == DType::U8 ? 128 : 0;
  return {astype(centered(X, Shift), DType::I8), centered(Zero, Shift)};
}

/// `(A - ZeroOfA) @ (B - ZeroOfB)`, with the zero points taken out of the sums.
static Tensor multiplyCentered(Tracer &T, const Tensor &A,
                               const Tensor &ZeroOfA, const Tensor &B,
                               const Tensor &ZeroOfB) {
  if (T.rank(A) < 2 || T.rank(B) < 2)
    return matmul(centered(A, ZeroOfA), centered(B, ZeroOfB));
  auto [X, Left] = asSigned(A, ZeroOfA);
  auto [Y, Right] = asSigned(B, ZeroOfB);
  return matmul(X, Y, DType::I32) -
         Left * sum(astype(Y, DType::I32), -2, true, DType::I32) -
         sum(centered(X, Left), -1, true, DType::I32) * Right;
}

static Value matMulInteger(Tracer &T) {
  Tensor None = astype(Value(0), DType::I32);
  return multiplyCentered(T, T[0], T.has(2) ? perRow(T, 2) : None, T[1],
                          T.has(3) ? T[3] : None);
}

static Value qLinearMatMul(Tracer &T) {
  Tensor Sums = multiplyCentered(T, T[0], perRow(T, 2), T[3], T[5]);
  Tensor Scale = asF32(perRow(T, 1)) * asF32(T[4]) / asF32(perRow(T, 6));
  return reshape(rint(asF32(Sums) * Scale) + asF32(perRow(T, 7)),
                 T.shape(Sums));
}

static const char *declineQLinear(const Node &N) {
  if (isFP8(N.input(0)->Type) || isFP8(N.input(3)->Type))
    return "its operands are not integers";
  return N.input(7)->Type == DType::U8
             ? nullptr
             : "releases of ONNX differ on whether a signed result saturates";
}

/// The first \p Count fields of \p Bits bits in each row of \p Bytes.
static Tensor unpack(const Tensor &Bytes, int64_t Rows, int64_t Bits,
                     int64_t Count) {
  std::vector<Tensor> Fields;
  for (int64_t Shift = 0; Shift < 8; Shift += Bits) {
    Tensor Field = Shift ? Bytes >> Shift : Bytes;
    Fields.push_back(Shift + Bits < 8 ? Field & ((1 << Bits) - 1) : Field);
  }
  return reshape(stack(Fields, -1), {Rows, -1})[{range(), range(0, Count)}];
}

/// Weft dequantises each weight in the thread that multiplies it.
static Value matMulNBits(Tracer &T) {
  enum { Weights = 1, Scales, Zeros, Bias = 5 };
  int64_t K = T->integer("K"), N = T->integer("N"),
          Bits = T->integer("bits", 4);
  int64_t Block = T->integer("block_size");
  if (Block < 1)
    throw Failure("the size of a block must be positive");
  int64_t Blocks = (K + Block - 1) / Block;
  DType Type = T[0].dtype();
  auto ByBlock = [&](const Tensor &X) {
    return astype(reshape(X, {N, Blocks, -1}), Type);
  };
  Value Zero = 1 << (Bits - 1);
  if (T.has(Zeros))
    Zero =
        ByBlock(isFloat(T[Zeros].dtype()) ? T[Zeros]
                                          : unpack(T[Zeros], N, Bits, Blocks));
  Tensor W = ByBlock(unpack(T[Weights], N, Bits, Blocks * Block));
  W = reshape((W - Zero) * ByBlock(T[Scales]), {N, -1})[{range(), range(0, K)}];
  Tensor Y = matmul(T[0], transpose(W));
  return T.has(Bias) ? Y + T[Bias] : Y;
}

static const char *declineGroupIndices(const Node &N) {
  return N.input(4) ? "it has indices of groups" : nullptr;
}

static constexpr OpInfo Ops[] = {
    {"DequantizeLinear", "axis block_size output_dtype", dequantize, nullptr,
     nullptr, /*ReadsPacked=*/true},
    {"DynamicQuantizeLinear", "", dynamicQuantize},
    {"MatMulInteger", "", matMulInteger},
    {"QLinearMatMul", "", qLinearMatMul, nullptr, declineQLinear},
    {"QuantizeLinear", "axis block_size output_dtype precision=0 saturate",
     quantize},
    {"com.microsoft.MatMulNBits",
     "K N accuracy_level bits=2|4|8 block_size weight_prepacked=0", matMulNBits,
     nullptr, declineGroupIndices}};

Span<OpInfo> onnx::quantizedOps() { return Ops; }
