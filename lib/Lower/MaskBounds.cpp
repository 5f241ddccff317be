//===- MaskBounds.cpp - The iterations that a mask leaves -----------------===//
// A score of -inf adds nothing to a sum of exponentials. If a comparison of
// positions selects that score, it is linear in the iteration, and the least
// and the greatest of its other terms bound the iterations in which it holds.
#include "MaskBounds.h"
#include <cmath>

using namespace weft;
using namespace weft::lower;

/// The variables that stand for all iterations of a block's loops start here.
constexpr unsigned FirstAnyId = 1 << 26;
/// Positions below this can be added without overflow.
constexpr int64_t Far = 1 << 28;

namespace {
/// Finds what must hold for the scores of one maximum to count.
struct MaskFinder : AttemptContext {
  Evaluator &Values;
  PointId At;
  /// None of these is negative there.
  Shape Margins = {};
  /// The values from memory that the current comparison has used.
  unsigned Loaded = 0;
  /// A bound on the sum of its other terms. A value that is far off must
  /// outweigh them.
  int64_t Reach = 0;
  int Budget = 256;

  std::optional<double> number(ValueId V) const {
    if (F[V].Opcode != Op::Constant || !isFloat(F[V].Type))
      return std::nullopt;
    return decodeFloat(F[V].Bits, F[V].Type);
  }
  bool isKnownEarly(ValueId V);
  std::optional<Expr> position(ValueId User, unsigned Operand, IndexId Root,
                               int64_t Sign);
  void addCondition(ValueId V, IndexId Root, bool Holds);
  void addScores(ValueId V, IndexId Root);
};
} // namespace

static bool variesInBlock(const Atom &A) {
  return A.Kind == Atom::Variable &&
         (A.Id == ir::ThreadId || (A.Id >= FirstAnyId && A.Id < ir::ThreadId));
}

bool MaskFinder::isKnownEarly(ValueId V) {
  return --Budget > 0 && Loops.Tensors[V].Transparent &&
         llvm::all_of(F[V].Operands,
                      [&](ValueId O) { return isKnownEarly(O); });
}

/// \p Sign times an integer operand of \p User, or more than that.
std::optional<Expr> MaskFinder::position(ValueId User, unsigned Operand,
                                         IndexId Root, int64_t Sign) {
  ValueId V = F[User].Operands[Operand];
  const Node &N = F[V];
  IndexId Own = Points.operandOf(User, Operand, Root);
  const Shape &Index = Points.element(Own, At).Index;
  if (--Budget < 0 || !isSigned(N.Type) || sizeOf(N.Type) < 4)
    return std::nullopt;
  if (llvm::is_contained({Op::Constant, Op::Iota, Op::Size}, N.Opcode)) {
    Expr Value = N.Opcode == Op::Constant
                     ? llvm::SignExtend64(N.Bits, 8 * sizeOf(N.Type))
                 : N.Opcode == Op::Iota ? Index[0]
                                        : N.Offsets[0];
    if (Value.min() <= -Far || Value.max() >= Far)
      return std::nullopt;
    Reach += std::max(-Value.min(), Value.max());
    return Value * Sign;
  }
  if (isView(N.Opcode) || N.Opcode == Op::Neg ||
      (N.Opcode == Op::Cast && N.Type == DType::I64))
    return position(V, 0, Own, N.Opcode == Op::Neg ? -Sign : Sign);
  if (llvm::none_of(Index,
                    [](const Expr &I) { return I.mentions(variesInBlock); }) &&
      isKnownEarly(V) && !Loaded++) {
    // A value that is far off either way, such as a length, bounds nothing.
    Value Wide = B.cast(Values.operand(User, Operand, Root, At), DType::I64);
    Value Biased = B.compute(Sign > 0 ? Op::Add : Op::Sub, DType::I64,
                             {B.constant(DType::I64, 2 * Far), Wide});
    return B.asPosition(Biased, 4 * Far) % (4 * Far + 1) - 2 * Far;
  }
  if (N.Opcode != Op::Add && N.Opcode != Op::Sub)
    return std::nullopt;
  std::optional<Expr> X = position(V, 0, Own, Sign),
                      Y = position(V, 1, Own,
                                   N.Opcode == Op::Sub ? -Sign : Sign);
  return X && Y ? std::optional(*X + *Y) : std::nullopt;
}

/// Adds what follows if the bool \p V is \p Holds.
void MaskFinder::addCondition(ValueId V, IndexId Root, bool Holds) {
  const Node &N = F[V];
  if (--Budget < 0)
    return;
  if (isView(N.Opcode) || N.Opcode == Op::Not)
    return addCondition(N.Operands[0], Points.operandOf(V, 0, Root),
                        Holds != (N.Opcode == Op::Not));
  if (N.Opcode == (Holds ? Op::And : Op::Or)) {
    for (ValueId Operand : N.Operands)
      addCondition(Operand, Root, Holds);
  } else if (N.Opcode == Op::Pad) {
    // The fill does not matter where another condition excludes it.
    IndexId Inner = Points.operandOf(V, 0, Root);
    for (auto [I, Extent, Padded, Offset] :
         llvm::zip_equal(Points.element(Inner, At).Index,
                         F[N.Operands[0]].Extents, N.Extents, N.Offsets))
      if (Offset != 0 ||
          (Extent != Padded && !llvm::is_contained(Margins, Extent - I - 1)))
        return;
    addCondition(N.Operands[0], Inner, Holds);
  } else if (N.Opcode == Op::Less || N.Opcode == Op::LessEqual) {
    Loaded = Reach = 0;
    std::optional<Expr> High = position(V, Holds, Root, 1),
                        Low = position(V, !Holds, Root, -1);
    if (High && Low && Reach < 2 * Far)
      Margins.push_back(*High + *Low - (Holds == (N.Opcode == Op::Less)));
  }
}

void MaskFinder::addScores(ValueId V, IndexId Root) {
  const Node &N = F[V];
  if (N.Type < DType::F16)
    return;
  bool Scales = (N.Opcode == Op::Mul || N.Opcode == Op::Div) &&
                number(N.Operands[1]) > 0 && number(N.Operands[1]) < INFINITY;
  if (isView(N.Opcode) || N.Opcode == Op::Cast || Scales)
    return addScores(N.Operands[0], Points.operandOf(V, 0, Root));
  for (unsigned Kept : {1, 2})
    if (N.Opcode == Op::Select && number(N.Operands[3 - Kept]) == -INFINITY) {
      addCondition(N.Operands[0], Root, Kept == 1);
      return addScores(N.Operands[Kept], Root);
    }
}

/// Narrows \p Range to the values of \p Iteration at which \p Margin may be 0
/// or more.
static void narrow(std::pair<Expr, Expr> &Range, const Expr &Margin,
                   const Expr &Iteration) {
  int64_t Slope = 0;
  Expr Most = Margin.constant();
  for (const Term &T : Margin.terms())
    if (Expr Own = Expr::of(T); Own == Iteration * T.Coefficient)
      Slope = T.Coefficient;
    else
      Most = Most + (Own.mentions(variesInBlock) ? Own.max() : Own);
  if (Slope < 0)
    Range.second = minimum(Range.second, Most / -Slope + 1);
  else if (Slope > 0)
    Range.first = maximum(Range.first, -(Most / Slope));
}

std::pair<Expr, Expr> lower::boundByMasks(const AttemptContext &C,
                                          Evaluator &Values, unsigned LoopClass,
                                          ArrayRef<ValueId> Inside) {
  const Fragment &F = C.F;
  std::pair<Expr, Expr> Whole(0, C.Loops.Classes[LoopClass].Loop.Extent);
  SmallVector<ValueId> Maxima;
  for (ValueId V : Inside) {
    const LoopGraph::Tensor &T = C.loopsOf(V);
    size_t At = llvm::find(T.Classes, LoopClass) - T.Classes.begin();
    if (At == T.Classes.size() || C.isPrefetched(V))
      return Whole;
    if (At < T.Position && !F.IsResult[V])
      continue;
    // Only a weighted sum of exponentials has distinct loops.
    if (!T.Reduced.IsReduced[At] || T.Distinct.empty())
      return Whole;
    ValueId Top = F[V].Operands[0];
    while (isView(F[Top].Opcode))
      Top = F[Top].Operands[0];
    if (F[Top].Opcode != Op::Reduce || F[Top].Combine != Combiner::Max ||
        !llvm::is_contained(Inside, Top))
      return Whole;
    Maxima.push_back(Top);
  }
  if (Maxima.empty() || !llvm::all_equal(Maxima))
    return Whole;

  ValueId Top = Maxima[0];
  PointId First = *C.Points.of(Top).begin();
  Shape Any = C.Points[First].Loops;
  Expr Iteration;
  for (auto [At, Id] : llvm::enumerate(C.loopsOf(Top).Classes))
    if (const auto &[Loop, Mode] = C.Loops.Classes[Id];
        Mode != LoopGraph::Class::Parallel) {
      Any[At] = Expr::variable(FirstAnyId + At, Loop.Extent);
      Iteration = Id == LoopClass ? Any[At] : Iteration;
    }
  MaskFinder Finder{C, Values, C.Points.moved(First, Any)};
  Finder.addScores(
      F[Top].Operands[0],
      C.Points.operandOf(Top, 0, C.Points.ownIndex(Top, /*Kept=*/false)));
  std::pair<Expr, Expr> Range = Whole;
  for (const Expr &Margin : Finder.Margins)
    narrow(Range, Margin, Iteration);
  Range.first = minimum(Range.first, Whole.second - 1);
  return {Range.first, maximum(Range.second, Range.first + 1)};
}
