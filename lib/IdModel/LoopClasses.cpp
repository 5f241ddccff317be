//===- LoopClasses.cpp - Which loop is which ------------------------------===//
#include "weft/IdModel/LoopClasses.h"

using namespace weft;

void LoopClasses::addTensor(ValueId V, const LoopDomain &Domain,
                            ArrayRef<bool> Varies) {
  Tensors[V] = {Domain, SmallVector<bool, 8>(Varies), NumAxes};
  NumAxes += Varies.size() + 2;
  for (llvm::IntEqClasses &Graph : Classes)
    Graph.grow(NumAxes);
}

/// Whether \p Coordinate is that of \p L in every iteration.
static bool follows(const Expr &Coordinate, const Nest &Loops,
                    const Nest::Loop &L) {
  return Loops.hasCoordinate(L, Coordinate) &&
         (!Coordinate.isConstant() || L.Extent == 1);
}

/// The number of outer loops that the two tensors can share. Each iteration of
/// those must produce a tile that has all that the same iteration reads.
unsigned LoopClasses::sharedDepth(const Read &R) const {
  const LoopDomain &From = *Tensors[R.Producer].Domain,
                   &To = *Tensors[R.Reader].Domain;
  auto Alike = [](const Nest::Loop &A, const Nest::Loop &B) {
    return A.Kind == B.Kind && A.Extent == B.Extent;
  };
  unsigned Depth = std::ranges::mismatch(From.loops(), To.loops(), Alike).in1 -
                   From.loops().begin();
  // Loops with equal coordinates correspond, even if the reader's inner loops
  // run past the end of the tensor.
  unsigned Sure = 0;
  while (R.Point && Sure < Depth &&
         follows((*R.Point)[Sure], To.nest(), To.loops()[Sure]))
    ++Sure;
  auto PositionIn = [](const LoopDomain &D, const Atom &A) -> size_t {
    return llvm::find_if(D.loops(),
                         [&](const Nest::Loop &L) {
                           return A.Kind == Atom::Variable && L.Id == A.Id;
                         }) -
           D.loops().begin();
  };
  for (auto [Axis, Own] : llvm::enumerate(From.index())) {
    if ((Nodes[R.Producer].Opcode == Op::Reduce &&
         llvm::is_contained(Nodes[R.Producer].Axes, int64_t(Axis))) ||
        (&From.nest() == &To.nest() && Own == R.Index[Axis]))
      continue;
    Expr Wanted = To.inLoops(R.Index[Axis]);
    Expr Made =
        From.inLoops(Own).substitute([&](const Atom &A) -> std::optional<Expr> {
          size_t At = PositionIn(From, A);
          if (At == From.loops().size())
            return std::nullopt;
          bool Paired =
              At < To.loops().size() && Alike(From.loops()[At], To.loops()[At]);
          return Paired ? To.loops()[At].variable()
                        : Expr::variable(~A.Id - 1, From.loops()[At].Extent);
        });
    for (; Depth > Sure && Made != Wanted; --Depth) {
      auto IsOuter = [&](const Atom &A) { return PositionIn(To, A) < Depth; };
      auto Inner = [&](const Expr &E) {
        return E.substitute([&](const Atom &A) {
          return IsOuter(A) ? std::optional(Expr(0)) : std::nullopt;
        });
      };
      Expr Tile = Inner(Made), Part = Inner(Wanted), Corner = Made - Tile;
      bool Slides = Corner.mentions([&](const Atom &A) {
        return A.Kind == Atom::Variable && !IsOuter(A);
      });
      if (Corner == 0 || (Corner == Wanted - Part && !Slides &&
                          Tile.min() <= Part.min() && Part.max() <= Tile.max()))
        break;
    }
  }
  return Depth;
}

bool LoopClasses::staysInThread(const Read &R) const {
  const Tensor &From = Tensors[R.Producer];
  const LoopDomain &To = *Tensors[R.Reader].Domain;
  Expr Wanted, Own;
  for (auto [L, Varies, Coordinate] :
       llvm::zip_equal(From.Domain->loops(), From.Varies, *R.Point)) {
    // Of the threads that compute the same element, the first stores it.
    if (L.Kind == LoopKind::Thread)
      Wanted = Wanted * L.Extent + (Varies ? To.inLoops(Coordinate) : 0);
  }
  for (const Nest::Loop &L : To.loops())
    if (L.Kind == LoopKind::Thread)
      Own = Own * L.Extent + L.variable();
  return dot(Wanted, Expr(1)) == Own;
}

LoopClasses::Read LoopClasses::relate(ValueId Reader, ValueId Producer,
                                      Shape Index) const {
  const LoopDomain &From = *Tensors[Producer].Domain,
                   &To = *Tensors[Reader].Domain;
  const Node &N = Nodes[Producer];
  Read R{Reader, Producer, std::move(Index)};
  R.Point = From.coordinatesOf(R.Index, rootShape(Nodes, Producer),
                               N.Opcode == Op::Reduce ? N.Axes : AxisList(),
                               To.nest());
  unsigned Depth = sharedDepth(R);
  for (auto [At, Own] : llvm::enumerate(From.loops())) {
    auto Moves = [&](const Nest::Loop &L) {
      return R.Point && L.Extent == Own.Extent && L.Extent != 1 &&
             follows((*R.Point)[At], To.nest(), L);
    };
    auto *Same =
        At < Depth ? &To.loops()[At] : llvm::find_if(To.loops(), Moves);
    R.Wanted.push_back(Same == To.loops().end()
                           ? Displaced
                           : axis(Reader, Same - To.loops().begin()));
  }
  if (R.Point && staysInThread(R))
    R.Threads = threadAxis(Reader);
  return R;
}

void LoopClasses::unify(ArrayRef<Read *> Reads) {
  // The tensors that have a loop in each Broadcast class.
  std::vector<llvm::BitVector> Owners(NumAxes);
  for (auto [V, T] : llvm::enumerate(Tensors))
    for (unsigned At = 0; At < T.Varies.size(); ++At) {
      Owners[T.First + At].resize(V + 1);
      Owners[T.First + At].set(V);
    }
  // Loops at one position cannot conflict and are those that can be inlined, so
  // they go first.
  for (bool SamePosition : {true, false})
    for (Read &R : llvm::make_pointee_range(Reads))
      for (auto [At, Wanted] : llvm::enumerate(R.Wanted)) {
        if (Wanted == Displaced ||
            (Wanted == axis(R.Reader, At)) != SamePosition)
          continue;
        Axis Own = axis(R.Producer, At), A = classOf(Broadcast, Own),
             B = classOf(Broadcast, Wanted);
        if (A != B && Owners[A].anyCommon(Owners[B])) {
          Wanted = Displaced;
          continue;
        }
        Owners[Classes[Broadcast].join(A, B)] |= Owners[std::max(A, B)];
        if (Tensors[R.Producer].Varies[At])
          Classes[Exact].join(Own, Wanted);
      }
  for (Read &R : llvm::make_pointee_range(Reads))
    if (R.Threads != Displaced)
      Classes[Exact].join(threadAxis(R.Producer), R.Threads);
}

bool LoopClasses::mayInline(const Read &R, unsigned Position) const {
  ArrayRef<Nest::Loop> To = Tensors[R.Reader].Domain->loops();
  Axis Own = axis(R.Producer, Position);
  return Position < To.size() &&
         To[Position].Kind ==
             Tensors[R.Producer].Domain->loops()[Position].Kind &&
         maps(Broadcast, Own, R.Wanted[Position]) &&
         maps(Broadcast, Own, axis(R.Reader, Position));
}
