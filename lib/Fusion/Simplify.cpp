//===- Simplify.cpp - Graph rewrites --------------------------------------===//
#include "Simplifier.h"
#include <cmath>

using namespace weft;

/// Whether every value of \p From is one of \p To.
static bool isLossless(DType From, DType To) {
  if (From == DType::Bool)
    return true;
  if (isFloat(From) || isFloat(To))
    return isFloat(From) && To >= DType::F32 && To > From;
  return To != DType::Bool && sizeOf(From) < sizeOf(To) &&
         isSigned(From) <= isSigned(To);
}

static Expr reducedLength(const Graph &G, const Node &N) {
  return product(extentsAlong(G[N.Operands[0]].Extents, N.Axes));
}

static bool isShortReduction(const Graph &G, const Node &N, int64_t MaxLength) {
  return N.Opcode == Op::Reduce && N.Operands.size() == 1 &&
         !(G[N.Operands[0]].Opcode == Op::Mul && G[N.Operands[0]].Bits) &&
         reducedLength(G, N).isConstant() &&
         reducedLength(G, N).constant() <= MaxLength;
}

size_t weft::countShortReductions(const Graph &G, int64_t MaxLength) {
  return llvm::count_if(G.nodes(), [&](const Node &N) {
    return isShortReduction(G, N, MaxLength);
  });
}

ValueId weft::findStatistic(const Graph &G, ValueId V, Combiner Combine,
                            ValueId Of, const AxisList &Axes) {
  Shape Kept = collapse(G[Of].Extents, Axes);
  if (G[V].Opcode != Op::Broadcast || G[V = G[V].Operands[0]].Extents != Kept)
    return NoValue;
  if (G[V].Opcode == Op::Reshape)
    V = G[V].Operands[0];
  const Node &N = G[V];
  bool Matches = N.Opcode == Op::Reduce && N.Combine == Combine &&
                 N.Operands[0] == Of && N.Axes == Axes;
  return Matches ? V : NoValue;
}

ValueId Simplifier::spread(ValueId V, ArrayRef<int64_t> Axes,
                           const Shape &Extents) {
  Shape From = G[V].Extents, Placed(Extents.size(), 1);
  AxisList Order = axisRange(0, Axes.size());
  std::ranges::stable_sort(Order, {}, [&](int64_t D) { return Axes[D]; });
  for (int64_t D : Order)
    if (Axes[D] >= 0)
      Placed[Axes[D]] = From[D];
  V = make({Op::Permute, G[V].Type, extentsAlong(From, Order), {V}, Order});
  return broadcast(reshape(V, Placed), Extents);
}

SmallVector<ValueId> Simplifier::unstack(ValueId V, ArrayRef<int64_t> Axes) {
  Shape Lengths = extentsAlong(G[V].Extents, Axes);
  Node One{Op::Slice, G[V].Type, collapse(G[V].Extents, Axes), {V}};
  One.Axes.assign(One.rank(), 1);
  One.Offsets.resize(One.rank());
  SmallVector<ValueId> Slices;
  for (int64_t I : llvm::seq(product(Lengths).constant())) {
    for (auto [Axis, At] : llvm::zip_equal(Axes, unflatten(I, Lengths)))
      One.Offsets[Axis] = At;
    Slices.push_back(make(One));
  }
  return Slices;
}

ValueId Simplifier::combine(Combiner Combine, ValueId A, ValueId B) {
  DType Type = G[A].Type;
  return Combine == Combiner::Replace
             ? B
             : map(scalarOpOf(Combine, Type), Type, {A, B});
}

/// Whether \p Slice reverses the axis of a scan from which at most \p Depth
/// elementwise ops lead to \p V.
bool Simplifier::flipsScan(const Node &Slice, ValueId V, unsigned Depth) const {
  const Node &N = G[V];
  if (N.Opcode == Op::Scan)
    return Slice.Axes[N.Axes[0]] == -1 &&
           Slice.Extents[N.Axes[0]] == N.Extents[N.Axes[0]];
  return Depth && isElementwise(N.Opcode) && N.Opcode != Op::WrapIndex &&
         llvm::any_of(N.Operands, [&](ValueId Operand) {
           return flipsScan(Slice, Operand, Depth - 1);
         });
}

std::optional<ValueId> Simplifier::foldView(Node N) {
  Node From = G[N.Operands[0]];
  bool Moves =
      N.Opcode == Op::Permute
          ? !llvm::is_sorted(N.Axes)
          : llvm::any_of(N.Offsets, [](const Expr &E) { return E != 0; });
  if (N.Extents == From.Extents && !Moves)
    return N.Operands[0];
  if (N.Opcode == Op::Pad)
    return isEmpty(From) ? std::optional(spread(N.Operands[1], {}, N.Extents))
                         : std::nullopt;
  if (match(N.Operands[0], Op::Constant))
    return constant(N.Type, N.Extents, From.Bits);
  // A scan that runs the other way can share loops with the flip's readers.
  constexpr unsigned MaxFlipped = 5;
  if (N.Opcode == Op::Slice && !Options.Scheduled &&
      llvm::is_contained(N.Axes, -1) &&
      flipsScan(N, N.Operands[0], MaxFlipped)) {
    ValueId Flip = G.add(N);
    if (Flipped.contains(Flip))
      return Flipped[Flip];
    for (ValueId &Operand : From.Operands)
      Operand = applyView(N, Operand);
    if (From.Opcode == Op::Scan)
      From.Offsets.assign(!scansBackwards(From), -1);
    From.Extents = N.Extents;
    return Flipped[Flip] = make(std::move(From));
  }
  if (!match(N.Operands[0], N.Opcode))
    return std::nullopt;
  for (auto [D, Axis] : llvm::enumerate(N.Axes)) {
    if (N.Opcode == Op::Slice)
      N.Offsets[D] = From.Offsets[D] + N.Offsets[D] * From.Axes[D];
    if (N.Opcode == Op::Permute)
      Axis = From.Axes[Axis];
    else
      Axis = N.Extents[D] == 1 ? 1 : Axis * From.Axes[D];
  }
  N.Operands = From.Operands;
  return make(N);
}

std::optional<ValueId> Simplifier::foldElementwise(Node N) {
  if (N.Opcode == Op::Copy)
    return std::nullopt;
  if (N.Opcode == Op::Cast) {
    if (G[N.Operands[0]].Type == N.Type)
      return N.Operands[0];
    if (auto Inner = match(N.Operands[0], Op::Cast)) {
      DType Source = G[Inner->Operands[0]].Type;
      if (isLossless(Source, Inner->Type) &&
          (Source == N.Type || Inner->Type != DType::F64))
        return cast(Inner->Operands[0], N.Type);
    }
  }
  if (std::optional<ValueId> Quotient = divideByProducts(N))
    return Quotient;
  // Compute first and broadcast afterwards.
  Shape Small(N.rank(), 1);
  bool HasBroadcast = false;
  for (ValueId V : N.Operands) {
    auto Source = match(V, Op::Broadcast);
    if (!Source && !match(V, Op::Constant))
      return std::nullopt;
    HasBroadcast |= Source.has_value();
    for (unsigned D = 0; Source && D < N.rank(); ++D)
      if (G[Source->Operands[0]].Extents[D] != 1)
        Small[D] = N.Extents[D];
  }
  if (!HasBroadcast || Small == N.Extents)
    return std::nullopt;
  for (ValueId &V : N.Operands)
    V = G[V].Opcode == Op::Constant ? constant(G[V].Type, Small, G[V].Bits)
                                    : broadcast(G[V].Operands[0], Small);
  std::swap(N.Extents, Small);
  return broadcast(make(N), Small);
}

/// A dividend of 16 bits or fewer has an exact product with the leading bits of
/// a constant's reciprocal, and one fma adds the rest. That mostly gives the
/// correctly rounded quotient, and there are few enough dividends to try all.
std::optional<ValueId> Simplifier::divideByProducts(const Node &N) {
  if (N.Opcode != Op::Div || N.Type != DType::F32 || Options.Scheduled)
    return std::nullopt;
  Node Cast = G[N.Operands[0]], Divisor = G[N.Operands[1]];
  if (Cast.Opcode != Op::Cast || Divisor.Opcode != Op::Constant)
    return std::nullopt;
  DType From = G[Cast.Operands[0]].Type;
  unsigned Bits = 8 * sizeOf(From);
  if (Bits > 16 || Sizes.hint(product(N.Extents)) >> Bits == 0)
    return std::nullopt;

  float Y = decodeFloat(Divisor.Bits, N.Type);
  if (!std::isnormal(Y) || !std::isnormal(1 / Y))
    return std::nullopt;
  int Significant = isFloat(From) && Bits == 16 ? precisionOf(From) : Bits,
      Unit = std::ilogb(1 / Y) + Significant - 23;
  // A product with the least bf16 must not underflow.
  Unit = From == DType::BF16 ? std::max(Unit, -16) : Unit;
  float High = std::ldexp(std::trunc(std::ldexp(1.0 / Y, -Unit)), Unit),
        Low = 1.0 / Y - High;
  for (uint64_t Code = 0; Code >> Bits == 0; ++Code) {
    float X = isFloat(From) ? decodeFloat(Code, From) : Code;
    if (!std::isnan(X) && std::bit_cast<uint32_t>(std::fma(X, Low, X * High)) !=
                              std::bit_cast<uint32_t>(X / Y))
      return std::nullopt;
  }
  ValueId X = N.Operands[0];
  ValueId Leading = map(Op::Mul, N.Type, {X, number(High, N.Type, N.Extents)});
  return map(Op::Fma, N.Type, {X, number(Low, N.Type, N.Extents), Leading});
}

std::optional<ValueId> Simplifier::foldConcatenate(Node N) {
  // Every element tests every piece, and a kernel has only so many parameters.
  constexpr size_t MaxPieces = 16;
  size_t Count = N.Operands.size();
  llvm::erase_if(N.Operands, [&](ValueId V) { return isEmpty(G[V]); });
  if (N.Operands.size() == 1)
    return N.Operands[0];
  if (std::optional<ValueId> Rolled = gatherRoll(N))
    return Rolled;
  if (N.Operands.size() <= MaxPieces)
    return N.Operands.size() == Count ? std::nullopt : std::optional(make(N));
  SmallVector<ValueId, 3> Groups;
  for (ArrayRef<ValueId> Rest = N.Operands; !Rest.empty();) {
    Node Group{Op::Concatenate, N.Type, N.Extents,
               SmallVector<ValueId, 3>(Rest.take_front(MaxPieces)), N.Axes};
    Expr &Extent = Group.Extents[N.Axes[0]] = 0;
    for (ValueId V : Group.Operands)
      Extent = Extent + G[V].Extents[N.Axes[0]];
    Rest = Rest.drop_front(Group.Operands.size());
    Groups.push_back(make(Group));
  }
  N.Operands = Groups;
  return make(N);
}

std::optional<ValueId> Simplifier::foldReduce(Node N) {
  ValueId Source = N.Operands[N.Bits];
  DType State = computeType(G[Source].Type);
  if (isEmpty(G[Source]))
    return cast(identity(N.Combine, State, N.Extents, N.Bits), N.Type);
  Expr Length = reducedLength(G, N);
  if (Length == 1 && !normalizes(N.Combine))
    return cast(reshape(Source, N.Extents), N.Type);
  if (isShortReduction(G, N, Options.UnrolledLength))
    return unrollReduction(N);
  // Up to this length, a block can keep a row's exponentials in registers.
  constexpr int64_t LongRow = 8192;
  if (Options.Scheduled || Sizes.hint(Length) <= LongRow)
    return std::nullopt;
  if (Options.FixedOrder && (N.Opcode == Op::Scan || !Length.isConstant()))
    return std::nullopt;
  return N.Opcode == Op::Scan ? splitScan(N) : mergeMaxAndSum(N);
}

/// Slices can be read anywhere and computed again, which a reduction cannot.
ValueId Simplifier::unrollReduction(const Node &N) {
  ValueId Source = N.Operands[0];
  DType State = computeType(G[Source].Type);
  SmallVector<ValueId> Terms = unstack(Source, N.Axes);
  ValueId Total = identity(N.Combine, State, G[Terms[0]].Extents);
  for (ValueId Term : Terms)
    Total = combine(N.Combine, Total, cast(Term, State));
  return reshape(cast(Total, N.Type), N.Extents);
}

/// Turns sum(exp(x - max(x))) into a reduction that need not wait for the
/// maximum. The next pass makes the maximum its other component.
std::optional<ValueId> Simplifier::mergeMaxAndSum(const Node &N) {
  Node Exp = G[N.Operands[0]];
  if (Options.Strict || N.Combine != Combiner::Sum || Exp.Opcode != Op::Exp ||
      Exp.Type < DType::F32 || G[Exp.Operands[0]].Opcode != Op::Sub)
    return std::nullopt;
  Node Sub = G[Exp.Operands[0]];
  ValueId X = Sub.Operands[0];
  if (findStatistic(G, Sub.Operands[1], Combiner::Max, X, N.Axes) == NoValue)
    return std::nullopt;
  ValueId Ones = number(1, Exp.Type, Exp.Extents);
  ValueId Top = reduce(Combiner::MaxSumExp, Exp.Type, N.Extents, {X, Ones},
                       N.Axes),
          Sum =
              reduce(Combiner::MaxSumExp, N.Type, N.Extents, {X, Ones}, N.Axes,
                     /*Component=*/1);
  // Under a maximum of -inf the pair adds zeros, but the program adds NaNs.
  ValueId AllMasked = map(Op::Equal, DType::Bool,
                          {Top, number(-INFINITY, Exp.Type, N.Extents)});
  return map(Op::Select, N.Type,
             {AllMasked, number(NAN, N.Type, N.Extents), Sum});
}

/// A block scans one line, so few long lines are cut into chunks, each of which
/// starts from the total of those before it.
std::optional<ValueId> Simplifier::splitScan(const Node &N) {
  constexpr int64_t Chunk = 4096, EnoughLines = 256;
  int64_t Axis = N.Axes[0];
  Expr Length = N.Extents[Axis], Chunks = ceilDiv(Length, Chunk);
  if (N.Operands.size() > 1 || Sizes.hint(Length) < 8 * Chunk ||
      Sizes.hint(product(N.Extents)) >= EnoughLines * Sizes.hint(Length))
    return std::nullopt;
  DType Type = computeType(G[N.Operands[0]].Type);
  ValueId Identity = identity(N.Combine, Type);
  Shape Flat = N.Extents, Tiled = N.Extents;
  Flat[Axis] = Chunks * Chunk;
  Tiled[Axis] = Chunks;
  Tiled.insert(Tiled.begin() + Axis + 1, Chunk);
  Shape Totals = collapse(Tiled, Axis + 1);
  auto Scan = [&](ValueId V, int64_t Along) {
    return G.add(
        {Op::Scan, Type, G[V].Extents, {V}, {Along}, N.Offsets, 0, N.Combine});
  };
  ValueId X = reshape(pad(cast(N.Operands[0], Type), Identity, Flat), Tiled);
  ValueId Each = reduce(N.Combine, Type, Totals, {X}, {Axis + 1});
  ValueId Start = broadcast(
      Scan(pad(Each, Identity, Totals, Axis, scansBackwards(N) ? -1 : 1), Axis),
      Tiled);
  ValueId Result = combine(N.Combine, Start, Scan(X, Axis + 1));
  return cast(pad(reshape(Result, Flat), Identity, N.Extents), N.Type);
}

/// The start of a scan is the scan of the start. An exclusive scan, which is
/// written with one element too many, can then share loops with its readers.
/// \p Slice is taken of the old value \p V.
std::optional<ValueId> Simplifier::shortenScan(const Node &Slice, ValueId V) {
  Node Scan = Old[V];
  if (Options.Scheduled || Uses[V] > 1 || Scan.Opcode != Op::Scan)
    return std::nullopt;
  int64_t Axis = Scan.Axes[0];
  if (Scan.Operands.size() > 1 || scansBackwards(Scan) ||
      Slice.Offsets[Axis] != 0 || Slice.Axes[Axis] != 1)
    return std::nullopt;
  Scan.Extents = Slice.Extents;
  std::optional<ValueId> Inner = shortenScan(Slice, Scan.Operands[0]);
  Scan.Operands = {Inner ? *Inner : applyView(Slice, Map[Scan.Operands[0]])};
  return make(std::move(Scan));
}

ValueId Simplifier::expandMatmul(const Node &N) {
  int64_t Rank = N.rank();
  DType Type = computeType(N.Type);
  Shape All = N.Extents;
  All.insert(All.end() - 1, G[N.Operands[0]].Extents.back());
  AxisList Left = axisRange(0, Rank), Right = Left;
  Right[Rank - 2] = Rank - 1;
  Right[Rank - 1] = Rank;
  ValueId A = spread(cast(N.Operands[0], Type), Left, All);
  ValueId B = spread(cast(N.Operands[1], Type), Right, All);
  ValueId Product = make(
      {Op::Mul, Type, All, {A, B}, {}, {}, (N.Bits & ~1) | Options.FixedOrder});
  return make({Op::Reduce, N.Type, N.Extents, {Product}, {Rank - 1}});
}

ValueId Simplifier::make(Node N) {
  if (N.Opcode != Op::Input &&
      (isEmpty(N) || (N.Opcode == Op::Gather && isEmpty(G[N.Operands[0]]))))
    return constant(N.Type, N.Extents, isEmpty(N) ? 0 : N.Bits);
  std::optional<ValueId> Folded;
  if (isElementwise(N.Opcode))
    Folded = foldElementwise(N);
  else if (isView(N.Opcode) || N.Opcode == Op::Pad)
    Folded = foldView(N);
  else if (N.Opcode == Op::Concatenate)
    Folded = foldConcatenate(N);
  else if (N.Opcode == Op::Reduce || N.Opcode == Op::Scan)
    Folded = foldReduce(N);
  else if (N.Opcode == Op::Matmul) {
    // A library call pays only for real matrices, and has no fp8 result.
    const Expr &Inner = G[N.Operands[0]].Extents.back();
    if (!Options.LibraryMatmul || N.Bits || Inner.max() <= 1 ||
        N.Type < DType::F16)
      Folded = expandMatmul(N);
  }
  return Folded ? *Folded : G.add(std::move(N));
}

/// Makes one node of a sum and a temporary product that only it reads. Both
/// still round. Schedules refer to unnamed tensors by their position in the
/// simplified graph, so which products qualify must not change.
std::optional<ValueId> Simplifier::pairProductWithSum(ValueId V) {
  const Node &N = Old[V];
  if ((N.Opcode != Op::Add && N.Opcode != Op::Sub) || N.Type < DType::F32)
    return std::nullopt;
  for (unsigned Side : {1, 0}) {
    ValueId Product = N.Operands[Side];
    if (Old[Product].Opcode != Op::Mul || Uses[Product] > 1 || Named[Product] ||
        Pinned.contains(Map[Product]))
      continue;
    SmallVector<ValueId, 3> Operands = {Map[Old[Product].Operands[0]],
                                        Map[Old[Product].Operands[1]],
                                        Map[N.Operands[!Side]]};
    if (ValueId &Negated = Operands[Side ? 1 : 2]; N.Opcode == Op::Sub)
      Negated = map(Op::Neg, N.Type, {Negated});
    return make({Op::Fma, N.Type, N.Extents, Operands, {}, {}, /*Bits=*/1});
  }
  return std::nullopt;
}

Graph Simplifier::run(bool Pair) {
  std::vector<bool> Keep(Old.size());
  for (const auto &[Name, V] : Old.Names) {
    Named[V] = Named[V] || !Name.starts_with('_');
    Keep[V] = Keep[V] || (Options.Scheduled &&
                          (Named[V] || Options.Scheduled->contains(Name)));
  }
  std::map<std::pair<ValueId, AxisList>, ValueId> Ones;
  for (ValueId V = 0; V < Old.size(); ++V)
    if (const Node &N = Old[V]; Uses[V] && N.Opcode == Op::Reduce &&
                                N.Combine == Combiner::MaxSumExp &&
                                Old[N.Operands[1]].Opcode == Op::Constant)
      Ones[{N.Operands[0], N.Axes}] = N.Operands[1];

  for (const Input &I : Old.Inputs)
    Map[I.Value] = G.add(Old[I.Value]);
  return rewrite([&](ValueId V, Node N) {
    if (!Uses[V])
      return Map[V];
    if (N.Opcode == Op::Reduce && N.Combine == Combiner::Max &&
        !Options.Scheduled)
      if (auto One = Ones.find({Old[V].Operands[0], N.Axes});
          One != Ones.end()) {
        N.Combine = Combiner::MaxSumExp;
        N.Operands.push_back(G.add(Old[One->second]));
      }
    // The operands of an empty value count as unused, and have no new values.
    if (isEmpty(N))
      return make(std::move(N));
    if ((N.Opcode == Op::Gather || N.Opcode == Op::Scatter) &&
        !Options.Scheduled)
      N = followRanges(std::move(N));
    std::optional<ValueId> Merged = N.Opcode == Op::Scatter ? foldScatter(V, N)
                                    : N.Opcode == Op::Slice
                                        ? shortenScan(N, Old[V].Operands[0])
                                        : std::nullopt;
    if (!Merged && Pair)
      Merged = pairProductWithSum(V);
    ValueId New = Merged ? *Merged : make(std::move(N));
    if (Old[V].Opcode == Op::Select)
      for (const Output &O : Old.Outputs)
        if (O.Value == V && O.Updates)
          New = overwriteSlice(O, New).value_or(New);
    if (Keep[V])
      Pinned.insert(New);
    return New;
  });
}

Graph weft::simplify(Graph G, const SimplifyOptions &Options,
                     const Guards &Sizes) {
  for (bool Pair = false;;) {
    Graph Next = Simplifier(G, Options, Sizes).run(Pair);
    bool Changed = Next.nodes() != G.nodes();
    G = std::move(Next);
    if (!Changed && (Pair || Options.Strict))
      return separateBuffers(guardEmptyReductions(G, Sizes),
                             Options.Scheduled.has_value());
    Pair = !Changed;
  }
}
