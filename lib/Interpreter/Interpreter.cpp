//===- Interpreter.cpp - The reference evaluator --------------------------===//
#include "weft/Interpreter/Interpreter.h"
#include "Estimate.h"
#include "Walk.h"
#include "llvm/Support/Format.h"
#include <array>
#include <atomic>
#include <mutex>

using namespace weft;
using namespace weft::trace;

namespace {
struct Estimates : HostTensor {
  /// Empty if all are 0.
  std::vector<double> Slacks;
  unsigned Width = 0;

  Estimates() = default;
  Estimates(HostTensor T, bool Inexact)
      : HostTensor(std::move(T)), Slacks(Inexact ? size() : 0),
        Width(sizeOf(Type)) {}
  Estimate get(int64_t I) const {
    return {loadBits(Bytes.data(), I, Width), Slacks.empty() ? 0 : Slacks[I]};
  }
  void set(int64_t I, Estimate E) {
    storeBits(Bytes.data(), I, Width, E.Bits);
    if (!Slacks.empty())
      Slacks[I] = E.Slack;
  }
  size_t footprint() const {
    return Bytes.size() + Slacks.size() * sizeof(double);
  }
};

struct Interpreter {
  const Graph &G;
  const InterpreterOptions &Options;
  bool Bound; ///< Whether to compute error bounds.
  std::vector<Estimates> Values = std::vector<Estimates>(G.size());
  std::atomic<bool> IndexOutOfRange = false;

  /// Leaves the outputs in Values.
  Error run(ArrayRef<HostTensor> Inputs);
  const Estimates &operand(const Node &N, unsigned I) const {
    return Values[N.Operands[I]];
  }
  bool isInexact(const Node &N, bool Summed) const;
  void evaluate(const Node &N, ArrayRef<int64_t> Offsets, Estimates &Y);
  void elementwise(const Node &N, Estimates &Y) const;
  Error custom(const Node &N, Estimates &Y) const;
  void view(const Node &N, ArrayRef<int64_t> Offsets, Estimates &Y) const;
  void pad(const Node &N, ArrayRef<int64_t> Offsets, Estimates &Y) const;
  void concatenate(const Node &N, Estimates &Y) const;
  void gather(const Node &N, Estimates &Y) const;
  void reduceOrScan(const Node &N, Estimates &Y) const;
  void sort(const Node &N, int64_t Count, Estimates &Y) const;
  void scatter(const Node &N, Estimates &Y) const;
  void matmul(const Node &N, Estimates &Y) const;
};

/// Finds the elements that a gather or a scatter selects.
struct Selector {
  Selector(const Node &N, ArrayRef<Estimates> Values);
  /// The offset for position \p I of the indices, or -1. \p Followed is the
  /// part that Strides give.
  int64_t find(int64_t I, int64_t Followed, bool &Uncertain) const;

  Integers Strides;
  SmallVector<std::tuple<const Estimates *, int64_t, int64_t>, 2> Indexed;
};
} // namespace

/// Sets each element to Element(position, walk), for a walk with \p Strides.
template <typename Function>
static void fill(Estimates &Y, ArrayRef<int64_t> Strides, Function Element) {
  inParallel(Y.size(), 1, [&](int64_t Begin, int64_t End) {
    Walk At(ArrayRef(Y.Extents).take_front(Strides.size()), Strides, Begin);
    for (int64_t I = Begin; I < End; ++I, At.next())
      Y.set(I, Element(I, At));
  });
}

static uint32_t philox(uint64_t Key, uint64_t Stream, uint64_t Position) {
  uint64_t Block = Position / 4;
  std::array<uint32_t, 4> X = {uint32_t(Block), uint32_t(Block >> 32),
                               uint32_t(Stream), uint32_t(Stream >> 32)};
  uint32_t Low = Key, High = Key >> 32;
  for (int Round = 0; Round < 10;
       ++Round, Low += 0x9E3779B9, High += 0xBB67AE85) {
    uint64_t P = uint64_t(0xD2511F53) * X[0], Q = uint64_t(0xCD9E8D57) * X[2];
    X = {uint32_t(Q >> 32) ^ X[1] ^ Low, uint32_t(Q),
         uint32_t(P >> 32) ^ X[3] ^ High, uint32_t(P)};
  }
  return X[Position % 4];
}

void Interpreter::elementwise(const Node &N, Estimates &Y) const {
  DType From = Values[N.Operands.back()].Type;
  fill(Y, {}, [&](int64_t I, const Walk &) {
    Estimate Operands[3];
    for (unsigned K = 0; K < N.Operands.size(); ++K)
      Operands[K] = operand(N, K).get(I);
    return estimateElement(N, From, Operands, !Y.Slacks.empty());
  });
}

/// Nothing is known about a custom op. So its slack is how far the result moves
/// when each operand goes to either end of its range, plus the error of a few
/// approximate steps.
Error Interpreter::custom(const Node &N, Estimates &Y) const {
  const CustomOp &Custom = G.CustomOps[N.Bits];
  if (!Options.EvaluateCustom)
    return makeError(ErrorCode::Unsupported,
                     "the interpreter cannot run the custom op '" +
                         Custom.Name + "'");
  std::vector<HostTensor> Operands;
  for (ValueId V : N.Operands)
    Operands.push_back(Values[V]);
  if (Error Err = Options.EvaluateCustom(Custom, Operands, N.Type)
                      .moveInto<HostTensor>(Y))
    return Err;

  for (auto [K, Operand] : llvm::enumerate(Operands)) {
    const Estimates &X = operand(N, K);
    for (int Side : {-1, 1}) {
      if (X.Slacks.empty())
        break;
      for (auto [I, Slack] : llvm::enumerate(X.Slacks))
        if (Slack && Slack != Undecided)
          Operand.setBits(I, fromReal(X[I] + Side * Slack, X.Type));
      Expected<HostTensor> Moved =
          Options.EvaluateCustom(Custom, Operands, N.Type);
      if (!Moved)
        return Moved.takeError();
      for (auto [I, Slack] : llvm::enumerate(Y.Slacks))
        Slack += X.Slacks[I] == Undecided
                     ? Undecided
                     : distance(Moved->bits(I), Y.bits(I), N.Type);
    }
    Operand = X;
  }
  for (auto [I, Slack] : llvm::enumerate(Y.Slacks))
    if (double Value = Y[I]; isFloat(N.Type) && std::isfinite(Value))
      Slack += std::ldexp(std::fabs(Value), 1 - int(precisionOf(N.Type))) +
               64 * epsilonOf(N.Type) * std::max(std::fabs(Value), 1.0);
  return Error::success();
}

void Interpreter::concatenate(const Node &N, Estimates &Y) const {
  Integers Strides = rowMajorStrides(Y.Extents);
  int64_t Base = 0;
  for (ValueId V : N.Operands) {
    const Estimates &X = Values[V];
    inParallel(X.size(), 1, [&](int64_t Begin, int64_t End) {
      Walk At(X.Extents, Strides, Begin);
      for (int64_t I = Begin; I < End; ++I, At.next())
        Y.set(Base + At.Offset, X.get(I));
    });
    Base += X.Extents[N.Axes[0]] * Strides[N.Axes[0]];
  }
}

void Interpreter::reduceOrScan(const Node &N, Estimates &Y) const {
  // Of the axes that stay, and of those that are combined.
  Integers Extents[2], Strides[2];
  ArrayRef<int64_t> All = operand(N, 0).Extents;
  for (auto [D, Extent, Stride] : llvm::enumerate(All, rowMajorStrides(All))) {
    bool Combined = llvm::is_contained(N.Axes, int64_t(D));
    Extents[Combined].push_back(Extent);
    Strides[Combined].push_back(Stride);
  }
  SmallVector<DType, 3> Types;
  for (ValueId V : N.Operands)
    Types.push_back(G[V].Type);
  int64_t Length = countOf(Extents[1]), First = 0;
  if (scansBackwards(N)) {
    First = (Length - 1) * Strides[1][0];
    Strides[1][0] *= -1;
  }
  inParallel(
      Y.size() ? countOf(Extents[0]) : 0, Length,
      [&](int64_t Begin, int64_t End) {
        Walk Row(Extents[0], Strides[0], Begin), At(Extents[1], Strides[1]);
        Row.Offset += First;
        for (int64_t I = Begin; I < End; ++I, Row.next()) {
          Accumulator State(N.Combine, Types);
          for (int64_t J = 0; J < Length; ++J, At.next()) {
            Estimate Tuple[3];
            for (unsigned K = 0; K < Types.size(); ++K)
              Tuple[K] = operand(N, K).get(Row.Offset + At.Offset);
            State.add(Tuple);
            if (N.Opcode == Op::Scan)
              Y.set(Row.Offset + At.Offset, State.result(N.Bits, N.Type));
          }
          if (N.Opcode == Op::Reduce)
            Y.set(I, State.result(N.Bits, N.Type));
        }
      });
}

void Interpreter::sort(const Node &N, int64_t Count, Estimates &Y) const {
  const Estimates &X = operand(N, 0);
  int64_t Length = X.Extents[N.Axes[0]],
          Stride = rowMajorStrides(X.Extents)[N.Axes[0]];
  auto SortRows = [&](int64_t Begin, int64_t End) {
    for (int64_t I = Begin; I < End; ++I) {
      int64_t First = I / Stride * Stride * Length + I % Stride;
      std::vector<Estimate> Row;
      for (int64_t J = 0; J < Length; ++J)
        Row.push_back(X.get(First + J * Stride));
      for (auto [J, E] : llvm::enumerate(sortRow(N, X.Type, Row)))
        Y.set(First + J * Stride, int64_t(J) < Count ? E : Estimate());
    }
  };
  inParallel(Y.size() ? Y.size() / Length : 0, Length, SortRows);
}

Selector::Selector(const Node &N, ArrayRef<Estimates> Values)
    : Strides(Values[N.Operands.back()].Extents.size()) {
  ArrayRef<int64_t> Extents = Values[N.Operands[0]].Extents;
  const ValueId *Next = N.Operands.end() - llvm::count(N.Axes, -1);
  for (auto [Axis, Extent, Stride] :
       llvm::zip_equal(N.Axes, Extents, rowMajorStrides(Extents)))
    if (Axis < 0)
      Indexed.emplace_back(&Values[*Next++], Extent, Stride);
    else
      Strides[Axis] += Stride;
}

int64_t Selector::find(int64_t I, int64_t Followed, bool &Uncertain) const {
  bool Inside = true;
  for (auto [Indices, Extent, Stride] : Indexed) {
    Estimate Index = Indices->get(I);
    Uncertain |= Index.Slack != 0;
    Inside &= Index.Bits < uint64_t(Extent);
    Followed += Inside ? Index.Bits * Stride : 0;
  }
  return Inside ? Followed : -1;
}

void Interpreter::scatter(const Node &N, Estimates &Y) const {
  const Estimates &Target = operand(N, 0), &Updates = operand(N, 1);
  fill(Y, {}, [&](int64_t I, const Walk &) { return Target.get(I); });
  Selector Select(N, Values);
  bool Uncertain = false;
  std::vector<std::pair<int64_t, int64_t>> Writes;
  Walk At(Updates.Extents, Select.Strides);
  for (int64_t I = 0, Count = Updates.size(); I < Count; ++I, At.next())
    if (int64_t Offset = Select.find(I, At.Offset, Uncertain); Offset >= 0)
      Writes.emplace_back(Offset, I);
  std::sort(Writes.begin(), Writes.end());

  for (size_t I = 0; I < Writes.size();) {
    int64_t Offset = Writes[I].first;
    Estimate Last = Target.get(Offset);
    Accumulator State(N.Combine, N.Type);
    bool Replaces = N.Combine == Combiner::Replace, Differ = false;
    if (!Replaces)
      State.add(&Last);
    for (size_t First = I; I < Writes.size() && Writes[I].first == Offset;
         ++I) {
      Estimate Update = Updates.get(Writes[I].second);
      Differ |= I != First &&
                (Update.Bits != Last.Bits || Update.Slack != Last.Slack);
      Last = Update;
      if (!Replaces)
        State.add(&Update);
    }
    Y.set(Offset, Replaces
                      ? Estimate{Last.Bits, Differ ? Undecided : Last.Slack}
                      : State.result(0, N.Type));
  }
  if (Uncertain)
    llvm::fill(Y.Slacks, Undecided);
}

/// The weights of a softmax may be rounded before they are normalised. If \p V
/// is such weights, returns how far that can move one, relative to its size and
/// at least.
static std::pair<double, double> roundingOfWeights(const Graph &G, ValueId V) {
  std::pair<double, double> Rounding;
  for (; isView(G[V].Opcode) || G[V].Opcode == Op::Cast; V = G[V].Operands[0])
    if (G[V].Type == DType::BF16 || G[V].Type == DType::F16)
      Rounding = G[V].Type == DType::BF16
                     ? std::pair(0x1p-7, std::max(Rounding.second, 0x1p-125))
                     : std::pair(std::max(Rounding.first, 0x1p-10), 0x1p-24);
  bool Normalised =
      G[V].Opcode == Op::Div && G[G[V].Operands[0]].Opcode == Op::Exp;
  return Normalised ? Rounding : std::pair(0.0, 0.0);
}

void Interpreter::matmul(const Node &N, Estimates &Y) const {
  auto [Relative, Least] = roundingOfWeights(G, N.Operands[0]);
  const Estimates &A = operand(N, 0), &B = operand(N, 1);
  int64_t Rows = A.Extents.end()[-2], Depth = A.Extents.back(),
          Columns = B.Extents.back();
  std::vector<double> Right = B.values();
  struct Sums {
    double Total = 0, Magnitudes = 0, Slacks = 0, SquaredSlacks = 0;
  };
  inParallel(
      Y.size() ? Y.size() / Columns : 0, Columns * Depth,
      [&](int64_t Begin, int64_t End) {
        for (int64_t Row = Begin; Row < End; ++Row) {
          std::vector<Sums> Dots(Columns);
          for (int64_t K = 0; K < Depth; ++K) {
            double X = A[Row * Depth + K], R = A.get(Row * Depth + K).Slack;
            if (Relative && std::isfinite(X))
              R += Relative * std::fabs(X) + Least;
            int64_t I = (Row / Rows * Depth + K) * Columns;
            for (Sums &S : Dots) {
              double W = Right[I], Q = B.Slacks.empty() ? 0 : B.Slacks[I];
              double Slack =
                  (R ? R * (std::fabs(W) + Q) : 0) + (Q ? Q * std::fabs(X) : 0);
              S = {S.Total + X * W, S.Magnitudes + std::fabs(X * W),
                   S.Slacks + Slack, S.SquaredSlacks + Slack * Slack};
              ++I;
            }
          }
          for (auto [Column, S] : llvm::enumerate(Dots)) {
            // Sums of products of i8 are exact in a double.
            if (!isFloat(N.Type)) {
              Y.set(Row * Columns + Column,
                    {uint32_t(int64_t(S.Total)), S.Slacks ? Undecided : 0});
              continue;
            }
            // Worst-case bounds would accept anything after a few layers. So
            // the operands' errors are modelled as one common factor plus
            // independent noise.
            double Likely = 4 * std::sqrt(S.SquaredSlacks) +
                            S.Slacks * std::fabs(S.Total) / S.Magnitudes;
            // Tensor cores truncate their sums.
            double Error =
                std::fmin(S.Slacks, Likely) +
                4 * summationError(Depth, S.Total, S.Magnitudes, N.Type);
            if (!std::isfinite(S.Total))
              Error = std::isfinite(S.Slacks) ? 0 : Undecided;
            else if (std::isinf(roundTo(2 * S.Magnitudes, computeType(N.Type))))
              Error = Undecided;
            Y.set(Row * Columns + Column, around(S.Total, Error, N.Type));
          }
        }
      });
}

void Interpreter::view(const Node &N, ArrayRef<int64_t> Offsets,
                       Estimates &Y) const {
  const Estimates &X = operand(N, 0);
  Integers Source = rowMajorStrides(X.Extents), Strides(N.rank());
  int64_t Base = 0;
  for (unsigned D = 0; D < N.rank() && Y.size(); ++D) {
    if (N.Opcode == Op::Slice)
      Base += Offsets[D] * Source[D];
    if (Y.Extents[D] > 1)
      Strides[D] = N.Opcode == Op::Permute ? Source[N.Axes[D]]
                   : N.Opcode == Op::Slice ? Source[D] * N.Axes[D]
                                           : Source[D] * (X.Extents[D] != 1);
  }
  fill(Y, Strides,
       [&](int64_t, const Walk &At) { return X.get(Base + At.Offset); });
}

void Interpreter::pad(const Node &N, ArrayRef<int64_t> Offsets,
                      Estimates &Y) const {
  const Estimates &X = operand(N, 0);
  Integers Source = rowMajorStrides(X.Extents);
  fill(Y, Integers(N.rank()), [&](int64_t, const Walk &At) {
    int64_t Offset = 0;
    for (unsigned D = 0; D < N.rank(); ++D) {
      uint64_t Index = uint64_t(At.Index[D]) - Offsets[D];
      if (Index >= uint64_t(X.Extents[D]))
        return operand(N, 1).get(0);
      Offset += Index * Source[D];
    }
    return X.get(Offset);
  });
}

void Interpreter::gather(const Node &N, Estimates &Y) const {
  const Estimates &X = operand(N, 0);
  Selector Select(N, Values);
  fill(Y, Select.Strides, [&](int64_t I, const Walk &At) {
    bool Uncertain = false;
    int64_t Offset = Select.find(I, At.Offset, Uncertain);
    Estimate E = Offset < 0 ? Estimate{N.Bits} : X.get(Offset);
    return Estimate{E.Bits, Uncertain ? Undecided : E.Slack};
  });
}

/// Computes any node but an input or a custom op.
void Interpreter::evaluate(const Node &N, ArrayRef<int64_t> Offsets,
                           Estimates &Y) {
  const Estimates &X = N.Operands.empty() ? Y : operand(N, 0);
  auto Generate = [&](auto Element) {
    fill(Y, {}, [&](int64_t I, const Walk &) { return Estimate{Element(I)}; });
  };
  switch (N.Opcode) {
  case Op::Constant:
    return Generate([&](int64_t) { return N.Bits; });
  case Op::Iota:
  case Op::Size:
    return Generate([&](int64_t I) {
      return fromWhole(N.rank() ? I : Offsets[0], N.Type);
    });
  case Op::Random:
    return Generate([&](int64_t I) {
      return Estimate{philox(X.bits(0), N.Bits, I),
                      X.get(0).Slack ? Undecided : 0};
    });
  case Op::WrapIndex:
    return Generate([&](int64_t I) {
      Estimate E = X.get(I);
      Wide Index = toWhole(E.Bits, X.Type);
      Index += Index < 0 && N.Bits ? Offsets[0] : 0;
      bool Inside = Index >= 0 && Index < Offsets[0];
      if (!Inside || E.Slack)
        IndexOutOfRange = true;
      return Estimate{uint64_t(Inside ? Index : -1), E.Slack ? Undecided : 0};
    });
  case Op::Reshape:
    return Generate([&](int64_t I) { return X.get(I); });
  case Op::Broadcast:
  case Op::Permute:
  case Op::Slice:
    return view(N, Offsets, Y);
  case Op::Pad:
    return pad(N, Offsets, Y);
  case Op::Concatenate:
    return concatenate(N, Y);
  case Op::Reduce:
  case Op::Scan:
    return reduceOrScan(N, Y);
  case Op::Sort:
    return sort(N, Offsets[0], Y);
  case Op::Gather:
    return gather(N, Y);
  case Op::Scatter:
    return scatter(N, Y);
  case Op::Matmul:
    return matmul(N, Y);
  default:
    return elementwise(N, Y);
  }
}

/// The values whose elements may be the terms of a sum just as they are.
static std::vector<bool> findSummed(const Graph &G) {
  std::vector<bool> Summed(G.size());
  for (ValueId V = G.size(); V--;) {
    const Node &N = G[V];
    bool Combines = N.Opcode == Op::Reduce || N.Opcode == Op::Scan;
    bool Moves = !isElementwise(N.Opcode) || N.Opcode == Op::Copy ||
                 N.Opcode == Op::Cast || N.Opcode == Op::Select;
    if ((Combines && N.Combine == Combiner::Sum) || (Moves && Summed[V]))
      for (ValueId Operand : N.Operands)
        Summed[Operand] = true;
  }
  return Summed;
}

bool Interpreter::isInexact(const Node &N, bool Summed) const {
  if (!Bound || N.Operands.empty())
    return false;
  return llvm::any_of(N.Operands,
                      [&](ValueId V) { return !Values[V].Slacks.empty(); }) ||
         llvm::is_contained(
             {Op::Custom, Op::Reduce, Op::Scan, Op::Scatter, Op::Matmul},
             N.Opcode) ||
         (isElementwise(N.Opcode) && (Summed || N.Opcode != Op::Mul) &&
          addsSlack(N, G[N.Operands.back()].Type));
}

Error Interpreter::run(ArrayRef<HostTensor> Inputs) {
  SymbolValues Symbols;
  if (Error Err = solveSymbols(G, Inputs, Options.Symbols).moveInto(Symbols))
    return Err;
  std::vector<unsigned> Readers = countUses(G, /*ThroughEmpty=*/true);
  std::vector<bool> Summed = findSummed(G);
  double Live = 0;
  for (ValueId V = 0; V < G.size(); ++V) {
    const Node &N = G[V];
    if (!Readers[V])
      continue;
    Integers Extents, Offsets;
    if (Error Err = evaluateSizes(N.Extents, Symbols).moveInto(Extents))
      return Err;
    if (Error Err = evaluateSizes(N.Offsets, Symbols).moveInto(Offsets))
      return Err;
    bool Inexact = isInexact(N, Summed[V]);
    double Each = sizeOf(N.Type) + Inexact * sizeof(double);
    if (Error Err = checkHostMemory(Live + llvm::product_of(Extents, Each)))
      return Err;

    Estimates &Y = Values[V];
    Y = {N.Opcode == Op::Input ? Inputs[N.Bits] : HostTensor(N.Type, Extents),
         Inexact};
    if (N.Opcode == Op::Custom) {
      if (Error Err = custom(N, Y))
        return Err;
    } else if (N.Opcode != Op::Input) {
      evaluate(N, Offsets, Y);
    }
    if (llvm::all_of(Y.Slacks, std::logical_not<>()))
      Y.Slacks = std::vector<double>();
    Live += Y.footprint();
    for (ValueId Operand : N.Operands)
      if (!--Readers[Operand])
        Live -= std::exchange(Values[Operand], {}).footprint();
  }
  return Error::success();
}

Expected<Evaluation> weft::interpret(const Graph &G,
                                     ArrayRef<HostTensor> Inputs,
                                     const InterpreterOptions &Options) {
  Interpreter Run{G, Options, /*Bound=*/false};
  if (Error Err = Run.run(Inputs))
    return Err;
  Evaluation Result{.IndexOutOfRange = Run.IndexOutOfRange};
  for (const Output &O : G.Outputs)
    Result.Outputs.push_back(Run.Values[O.Value]);
  return Result;
}

static std::string shapeOf(const HostTensor &T) {
  return nameOf(T.Type).str() + shapeText(Shape(ArrayRef(T.Extents)));
}

static void printElement(llvm::raw_ostream &OS, uint64_t Bits, DType Type) {
  if (isFloat(Type))
    OS << llvm::format("%.*g", Type == DType::F64 ? 17 : 9,
                       decodeFloat(Bits, Type));
  else if (isSigned(Type))
    OS << int64_t(toWhole(Bits, Type));
  else
    OS << Bits;
}

/// Describes how \p Found differs, if it does.
static std::string compare(const HostTensor &Found, const Estimates &Wanted,
                           Comparison &Counts) {
  if (Found.Type != Wanted.Type || Found.Extents != Wanted.Extents)
    return "is " + shapeOf(Found) + ", not " + shapeOf(Wanted);
  int64_t Wrong = 0, First = INT64_MAX;
  std::mutex Lock;
  trace::inParallel(Wanted.size(), 1, [&](int64_t Begin, int64_t End) {
    int64_t Open = 0, Missed = 0, Earliest = INT64_MAX;
    for (int64_t I = Begin; I < End; ++I) {
      Estimate E = Wanted.get(I);
      uint64_t Bits = Found.bits(I);
      Open += E.Slack == Undecided;
      if (Bits != E.Bits && distance(Bits, E.Bits, Found.Type) > E.Slack &&
          !Missed++)
        Earliest = I;
    }
    std::lock_guard Guard(Lock);
    Counts.Undecided += Open;
    Wrong += Missed;
    First = std::min(First, Earliest);
  });
  Counts.Elements += Wanted.size();
  if (!Wrong)
    return "";

  std::string Text;
  llvm::raw_string_ostream OS(Text);
  Integers Index = Walk(Found.Extents, Found.Extents, First).Index;
  OS << "at " << shapeText(Shape(ArrayRef(Index))) << " is ";
  printElement(OS, Found.bits(First), Found.Type);
  OS << ", not ";
  printElement(OS, Wanted.bits(First), Found.Type);
  if (double Slack = Wanted.get(First).Slack)
    OS << llvm::format(" within %.3g", Slack);
  OS << " (" << Wrong << " of " << Wanted.size() << " elements are wrong)";
  return Text;
}

Expected<Comparison>
weft::compareWithInterpreter(const Graph &G, ArrayRef<HostTensor> Inputs,
                             ArrayRef<HostTensor> Outputs,
                             const InterpreterOptions &Options) {
  if (Outputs.size() != G.Outputs.size())
    return invalidArgument("expected " + Twine(G.Outputs.size()) +
                           " outputs, not " + Twine(Outputs.size()));
  Interpreter Run{G, Options, /*Bound=*/true};
  if (Error Err = Run.run(Inputs))
    return Err;
  Comparison Result{.IndexOutOfRange = Run.IndexOutOfRange};
  for (auto [I, Found] : llvm::enumerate(Outputs))
    if (std::string Text =
            compare(Found, Run.Values[G.Outputs[I].Value], Result);
        !Text.empty() && Result.matches())
      Result.Mismatch = "output " + std::to_string(I) + " " + Text;
  return Result;
}
