//===- AutoSchedule.cpp - The automatic scheduler -------------------------===//
#include "weft/AutoSchedule/AutoSchedule.h"
#include "WriteTiling.h"
#include "weft/AutoSchedule/CostModel.h"
#include "weft/IdModel/Boxes.h"
#include "llvm/ADT/DenseSet.h"
#include <cmath>
#include <deque>

using namespace weft;

/// The most fragments that share a launch.
constexpr size_t MaxParts = 32;

/// Puts each size into a class that one schedule serves well: its order of
/// magnitude, and whether it keeps the rows of large tensors aligned.
static void classifySizes(const Graph &G, Guards &Sizes) {
  auto ForEachTuned = [&](const Expr &E, auto Visit) {
    E.forEachSymbol([&](const Atom &A) {
      if (Expr Symbol = Expr::symbol(A.Name); !Sizes.isOpen(Symbol))
        Visit(Symbol);
    });
  };
  int64_t Largest = 0;
  for (const Input &I : G.Inputs) {
    Largest = std::max(Largest, Sizes.hint(product(G[I.Value].Extents)));
    for (const Expr &Extent : G[I.Value].Extents)
      ForEachTuned(Extent, [&](const Expr &Symbol) {
        int64_t Low = 0, High = 32;
        for (; High < Sizes.hint(Symbol) && High < limits::NarrowIndex;
             High *= High < 512 ? 16 : 32)
          Low = High;
        if (Low)
          Sizes.assume(Condition::less(Low, Symbol));
        Sizes.test(Condition::lessEqual(Symbol, High));
      });
  }
  int64_t Vector = 1;
  Shape Steps;
  for (const Input &I : G.Inputs) {
    const Node &N = G[I.Value];
    if (Sizes.hint(product(N.Extents)) < Largest / 16 + 1)
      continue;
    Vector = std::max<int64_t>(Vector, Target::VectorBytes /
                                           std::max(sizeOf(N.Type), 2u));
    for (auto [Extent, Stride] : llvm::zip_equal(N.Extents, stridesOf(G, I)))
      Steps.push_back(Stride == 1 ? Extent : Stride);
  }
  std::ranges::stable_sort(Steps, {},
                           [&](const Expr &E) { return Sizes.hint(E); });
  for (const Expr &Step : Steps)
    ForEachTuned(Step, [&](const Expr &Symbol) {
      if (Sizes.refine(Step).divisor() % Vector)
        Sizes.test(Condition::equal(Symbol % Vector, 0));
    });
}

namespace {
/// What a launch must know of a tiling of either kind.
struct Choice : Estimate {
  int64_t Block, Cluster;
  /// One of these is set.
  const Tiling *OfRows = nullptr;
  const ProductTiling *OfProducts = nullptr;

  Choice(const Tiling &C)
      : Estimate(C), Block(C.block()), Cluster(C.Cluster), OfRows(&C) {}
  Choice(const ProductTiling &C)
      : Estimate(C), Block(C.block()), Cluster(C.Cluster), OfProducts(&C) {}
  bool isStaged() const { return OfProducts && OfProducts->Stages; }
  bool isPersistent() const { return OfRows && OfRows->Persistent; }
};

/// The tilings of one problem, fastest first. One of the lists is empty.
struct Solutions {
  std::vector<Tiling> OfRows;
  std::vector<ProductTiling> OfProducts;

  std::optional<Choice> best() const {
    if (!OfProducts.empty())
      return OfProducts[0];
    return OfRows.empty() ? std::nullopt : std::optional<Choice>(OfRows[0]);
  }
};

/// A segment that is ready to be written.
struct Job {
  SmallVector<ValueId> Results;
  Fragment F;
  std::optional<Frame> Loops;
  double Company = 1;
  std::vector<Choice> Tilings;
  const Choice *Chosen = nullptr;
};

/// What distinguishes two tiling problems with the same target and sizes.
struct TilingKey {
  std::vector<Node> Nodes;
  std::vector<bool> IsResult;
  std::vector<TilingProblem::Buffer> Buffers;
  Shape Addresses;
  bool MaySplit, MayStage;
  double Company;

  bool operator==(const TilingKey &) const = default;
  struct Hash {
    size_t operator()(const TilingKey &Key) const {
      uint64_t Sum = 0;
      for (const Node &N : Key.Nodes)
        Sum = mixHash(Sum, N.hash());
      return Sum;
    }
  };
};

struct AutoScheduler {
  AutoSchedule &Done;
  /// The tilings' assumptions are added here. S does not know of them yet.
  Guards &Sizes;
  const Target &T;
  unsigned Candidate;
  Refusals &Refused;
  TilingFilter Filter;
  bool FixedOrder;
  Schedule &S = Done.Result;
  CommandWriter Out{S};
  std::function<Shape(ValueId)> StridesOf =
      std::bind_front(&Schedule::strides, &S);
  /// Whether staged operands have a say in the layouts, which they lose in a
  /// schedule block.
  bool Stages = llvm::any_of(S.graph().nodes(), isStagedProduct);
  std::vector<bool> IsRead;
  llvm::DenseSet<ValueId> InPlace, StillInCache;
  llvm::DenseMap<ValueId, unsigned> Alignments{};

  /// A model's layers repeat, so each problem is solved only once.
  std::unordered_map<TilingKey, Solutions, TilingKey::Hash> Tiled;

  TilingProblem problemOf(const Fragment &F, const Frame &Loops,
                          bool MaySplit) const {
    TilingProblem P{F,  Loops,    T,          S.sizes(),
                    {}, MaySplit, FixedOrder, Refused.allowStages(F)};
    for (ValueId V : F.Origin)
      P.Buffers.push_back(
          {Alignments.lookup_or(V, Target::VectorBytes), InPlace.contains(V)});
    return P;
  }
  const Solutions &tile(const Fragment &F, const Frame &Loops,
                        bool MaySplit = true, double Company = 1);
  Expected<Frame> frameOf(const Fragment &F) const {
    return Frame::analyse(F, StridesOf, S.sizes(), FixedOrder);
  }
  Error checkMerge(const Fragment &F, const Frame &Loops, PieceLookup Pieces);
  Error analyse(Job &J, ArrayRef<ValueId> Results);
  Error choose(Job &J, bool MaySplit);
  Error prepareFinish(Job &J, ArrayRef<ValueId> Results) {
    if (Error Err = analyse(J, Results))
      return Err;
    return choose(J, /*MaySplit=*/false);
  }
  void findCompany(std::deque<Job> &Jobs) const;
  void assumeFor(const Job &J);
  double microsToIssue(const Job &J) const;
  Error write(ArrayRef<Job *> Parts);
  void limitRegisters(ArrayRef<Job *> Parts);
  bool mayShareLaunch(ArrayRef<Job *> Parts, const Job &J) const;
  Error writeLevel(std::deque<Job> &Jobs);
  Error run();
};
} // namespace

const Solutions &AutoScheduler::tile(const Fragment &F, const Frame &Loops,
                                     bool MaySplit, double Company) {
  TilingProblem P = problemOf(F, Loops, MaySplit);
  P.Company = Company;
  TilingKey Key{F.Nodes,  F.IsResult, P.Buffers, {},
                MaySplit, P.MayStage, Company};
  // Constants matter only in that they decide which instructions can multiply.
  for (Node &N : Key.Nodes)
    N.Bits = N.Opcode == Op::Constant && !Loops.Products ? 0 : N.Bits;
  for (const Frame::Access &A : Loops.Accesses)
    Key.Addresses.push_back(A.Address);
  auto [Entry, New] = Tiled.try_emplace(std::move(Key));
  if (New && Loops.Products)
    Entry->second.OfProducts = enumerateProductTilings(P);
  else if (New)
    Entry->second.OfRows = enumerateTilings(P);
  return Entry->second;
}

/// Refuses a merge whose \p Pieces take less time one after the other.
Error AutoScheduler::checkMerge(const Fragment &F, const Frame &Loops,
                                PieceLookup Pieces) {
  // Each collective has shared memory of its own, which a long chain exhausts.
  constexpr unsigned FewCollectives = 16;
  if ((Loops.HoldsWholeRows ||
       Loops.Reductions + Loops.Scans > FewCollectives) &&
      !tile(F, Loops).best())
    return invalidSchedule("the kernel would grow too large");
  // The tiling of a sort depends on the number of its rows.
  if (FixedOrder && (Loops.Sorts ? Loops.Reductions + Loops.Scans > 0
                                 : !tile(F, Loops).best()))
    return invalidSchedule("its sums would change their order");
  if (llvm::any_of(F.Nodes, isStagedProduct) &&
      (!Loops.Products || Loops.Products->Staged.empty() ||
       llvm::none_of(tile(F, Loops).OfProducts,
                     std::mem_fn(&ProductTiling::Stages))))
    return invalidSchedule("a large matmul takes only operands that are in "
                           "memory, and work on its own results");
  // A chain computes nothing twice, and only as one kernel can it skip what a
  // mask excludes.
  if (Loops.Products
          ? Loops.Products->has(Contraction::Reduction::Feeder) &&
                tile(F, Loops).OfProducts[0].Fits
          : Loops.Sorts || !(Loops.HoldsWholeRows || mayBeBetterCut(Loops)))
    return Error::success();
  if (std::optional<Choice> Best = tile(F, Loops).best()) {
    if (Best->OfRows && !Loops.HoldsMatrices && !Loops.HoldsWholeRows &&
        !isSlowerThanTwoPasses(*Best->OfRows, Loops, T))
      return Error::success();
    double Apart = 0;
    for (const Fragment &Piece : Pieces())
      if (std::optional<Frame> Own = llvm::expectedToOptional(frameOf(Piece)))
        if (std::optional<Choice> C = tile(Piece, *Own).best())
          Apart += C->Micros;
    // A prologue rules out staged operands, which pay beyond one tile of rows.
    // It also costs more with each product that joins later.
    constexpr double PrologueMargin = 1.08;
    bool LosesStages = Best->OfProducts && Best->OfProducts->Instruction &&
                       Best->OfProducts->rows() > MatrixInstruction::Columns &&
                       Loops.Products->has(Contraction::Reduction::OfRows);
    if (Best->Micros * (LosesStages ? PrologueMargin : 1) < Apart)
      return Error::success();
  }
  if (Loops.Products)
    return invalidSchedule("each block of the product would compute it again");
  return invalidSchedule(
      Loops.canSplit() && !Loops.LateReductions
          ? "a reduction has no tile that suits both layouts"
          : "what a reduction runs over does not stay on chip "
            "until its result is known");
}

Error AutoScheduler::analyse(Job &J, ArrayRef<ValueId> Results) {
  J.Results.assign(Results.begin(), Results.end());
  J.F = extractFragment(S.nodes(), Results, [&](ValueId V) {
    return S.isStored(V) && (V >= IsRead.size() || IsRead[V]);
  });
  return frameOf(J.F).moveInto(J.Loops);
}

/// Contractions of the same rows and depth, such as the projections of one
/// activation, will share a launch. So each is tiled as if the others were more
/// of its columns.
void AutoScheduler::findCompany(std::deque<Job> &Jobs) const {
  using enum Contraction::Role;
  std::map<std::array<int64_t, 2>, SmallVector<Job *>> Alike;
  auto Extent = [&](const Job *J, std::initializer_list<Contraction::Role> Of) {
    return S.sizes().extentHint(
        J->Loops->extent(J->Loops->Products->factors(Of)));
  };
  for (Job &J : Jobs)
    if (J.Loops->Products)
      Alike[{Extent(&J, {Rows}), Extent(&J, {Groups, Depth})}].push_back(&J);
  auto WidthOf = [&](const Job *J) {
    return Extent(J, {Batch, Columns, Pieces}) *
           J->Loops->Products->count(Contraction::Reduction::Product);
  };
  for (ArrayRef<Job *> Launch : llvm::make_second_range(Alike)) {
    double Width = 0;
    for (Job *J : Launch.take_front(MaxParts))
      Width += WidthOf(J);
    for (Job *J : Launch)
      J->Company = std::max(Width / WidthOf(J), 1.0);
  }
}

Error AutoScheduler::choose(Job &J, bool MaySplit) {
  const Solutions &Found = tile(J.F, *J.Loops, MaySplit, J.Company);
  ArrayRef<Tiling> OfRows = Found.OfRows;
  if (MaySplit && Filter)
    OfRows = Filter(problemOf(J.F, *J.Loops, MaySplit), OfRows);
  llvm::append_range(J.Tilings, OfRows);
  llvm::append_range(J.Tilings, Found.OfProducts);
  if (J.Tilings.empty())
    return makeError(ErrorCode::Internal,
                     "no tiling fits '" + S.name(J.Results[0]) + "'");
  // A kernel that finishes a reduction always takes its best tiling.
  unsigned Offered = MaySplit ? J.Tilings.size() : 1;
  J.Chosen = &J.Tilings[std::min(Candidate, Offered - 1)];
  Done.Candidates = std::max(Done.Candidates, Offered);
  return Error::success();
}

void AutoScheduler::assumeFor(const Job &J) {
  for (const Expr &Size : indexedSizes(S, J.F))
    Sizes.test(Condition::lessEqual(Size, limits::NarrowIndex));
  // A few rows more or less change which tiling is best.
  if (const std::optional<Contraction> &Roles = J.Loops->Products) {
    constexpr int64_t FewRows = 64;
    Expr Rows = J.Loops->extent(Roles->Factors[Contraction::Rows]);
    int64_t Most = llvm::bit_ceil(uint64_t(Sizes.hint(Rows)));
    if (!Sizes.isOpen(Rows) &&
        Sizes.test(Condition::lessEqual(Rows, std::min(Most, FewRows))))
      Sizes.test(Condition::less(Most / 2, Rows));
  } else if (const Tiling &C = *J.Chosen->OfRows; C.Bound) {
    Expr Length = J.Loops->extent(C.Inner) + C.innerSlack();
    Sizes.assume(Condition::lessEqual(Length, C.Bound));
    Sizes.test(Condition::less(C.Bound > 8 ? C.Bound / 2 : 0, Length));
  }
}

/// A tiling's estimate counts work once, even if it is done at several
/// positions. This bound counts each, so that a graph with many slices does not
/// seem faster than another form of it.
double AutoScheduler::microsToIssue(const Job &J) const {
  const Tiling *C = J.Chosen->OfRows;
  if (!C || J.Loops->Reductions || J.Loops->Scans || J.Loops->Sorts)
    return 0;
  Coefficients K;
  CostModel Model(problemOf(J.F, *J.Loops, /*MaySplit=*/true), K);
  return double(Model.codeOfElement(*C)) * Model.extent(J.Loops->Order) /
         (Target::WarpSize * T.Multiprocessors *
          T.share(T.Card.WarpInstructions));
}

Error AutoScheduler::write(ArrayRef<Job *> Parts) {
  // About this much of what a kernel streams last stays in L2. So the next
  // kernel walks such a tensor backwards.
  constexpr double CachedBytes = 16e6;
  llvm::DenseSet<ValueId> Streamed;
  for (Job *J : Parts) {
    auto Name = [&](ValueId V) { return StringRef(S.name(V)); };
    SmallVector<StringRef> Recomputed;
    for (auto [V, Origin] : llvm::enumerate(J->F.Origin))
      if (S.isStored(Origin) && J->F[V].Opcode != Op::Input &&
          S.owner(Origin) == Origin)
        Recomputed.push_back(Name(Origin));
    StringRef Start = J == Parts[0] ? "kernel" : "part";
    if (Recomputed.empty())
      Out.run(Start, llvm::map_to_vector(J->Results, Name));
    else
      Out.run(Start, llvm::map_to_vector(J->Results, Name),
              Out.named("recomputes", Recomputed));
    for (ValueId V : J->Results)
      if (S.order(V).size() > 1 && (!llvm::is_sorted(S.order(V)) ||
                                    !S.sizes().conditions().empty() || Stages))
        Out.run("set_allocation_order", Name(V), S.order(V));

    bool Backwards = false;
    for (const Frame::Access &A : J->Loops->Accesses)
      if (A.Bytes > CachedBytes) {
        Backwards |= StillInCache.contains(J->F.Origin[A.Tensor]);
        Streamed.insert(J->F.Origin[A.Tensor]);
      }
    if (Backwards)
      Streamed.clear();
    const Choice &C = *J->Chosen;
    Done.Micros += std::max(C.Micros, microsToIssue(*J)) -
                   (J != Parts[0]) * Coefficients().LaunchTime;
    if (C.OfRows)
      writeTiling(Out, J->F, *J->Loops, *C.OfRows, Backwards);
    else
      writeProductTiling(Out, J->F, *J->Loops, *C.OfProducts);
    if (Error Err = Out.takeError())
      return Refused.add(J->F, std::move(Err));
    S.Kernels.back().Choice +=
        (J == Parts[0] ? "" : " | ") +
        (C.OfRows ? C.OfRows->str() : C.OfProducts->str());
    if (!Streamed.empty() || Backwards)
      StillInCache = Streamed;
  }
  limitRegisters(Parts);
  return Error::success();
}

/// Left alone, the driver's compiler takes up to twice the registers that a
/// tiling needs, and fewer blocks run than the cost model has counted on.
void AutoScheduler::limitRegisters(ArrayRef<Job *> Parts) {
  // The estimate does not hold for long formulas.
  constexpr int64_t MaxWork = 128;
  const Choice &First = *Parts[0]->Chosen;
  int64_t Count = T.BlocksPerSM;
  double Blocks = 0;
  bool Helps = true;
  for (Job *J : Parts) {
    Blocks += J->Chosen->Blocks;
    Count = std::min<int64_t>(Count, J->Chosen->BlocksPerSM);
    Helps &= J->Loops->Work <= MaxWork;
  }
  // A symbolic grid may grow far beyond its hint.
  int64_t Needed = std::ceil(Blocks / multiprocessorsFor(First.Cluster, T));
  if (First.isPersistent() || S.sizes().conditions().empty())
    Count = std::min(Count, Needed);
  if ((Helps && Needed > 1) || First.isPersistent())
    Out.run("min_blocks", Expr(Count));
}

/// Whether one kernel has room for \p J beside \p Parts.
bool AutoScheduler::mayShareLaunch(ArrayRef<Job *> Parts, const Job &J) const {
  constexpr size_t MaxAccesses = 200, MaxWork = 1024, MaxMaps = 8;
  SmallVector<const Job *> All(Parts);
  All.push_back(&J);
  size_t Accesses = 0, Work = 0, Maps = 0;
  ParameterCount Parameters;
  for (const Job *Part : All) {
    if (Refused.find(Part->Results[0]))
      return false;
    Accesses += Part->Loops->Accesses.size();
    Work += Part->Loops->Work;
    Parameters.add(Part->F, StridesOf);
    if (Part->Chosen->isStaged())
      Maps += Part->Loops->Products->Staged.size();
  }
  return All.size() <= MaxParts && Maps <= MaxMaps && Accesses <= MaxAccesses &&
         Work <= MaxWork && Parameters.fit();
}

/// Writes independent jobs. A job shares a launch if it has a good tiling with
/// the same number of threads.
Error AutoScheduler::writeLevel(std::deque<Job> &Jobs) {
  constexpr size_t OpenLaunches = 4;
  constexpr double LaunchMicros = 1.5, ShortMicros = 12;
  auto Order = llvm::to_vector(llvm::make_pointer_range(Jobs));
  std::ranges::stable_sort(Order, std::greater(),
                           [](Job *J) { return J->Chosen->Micros; });
  std::vector<SmallVector<Job *>> Launches;
  for (Job *J : Order) {
    auto Shares = [&](ArrayRef<Job *> Parts) {
      const Choice &First = *Parts[0]->Chosen;
      if (First.isPersistent() || !First.OfRows != !J->Chosen->OfRows ||
          !mayShareLaunch(Parts, *J))
        return false;
      // The time of a job in company is that of the whole launch.
      double Allowed =
          (J->Company > 1 ? First.Micros : J->Chosen->Micros) + LaunchMicros;
      // All parts get the registers and shared memory of the greediest.
      for (const Choice &C :
           llvm::drop_begin(J->Tilings, J->Chosen - J->Tilings.data()))
        if (C.Block == First.Block && C.isStaged() == J->Chosen->isStaged() &&
            C.Cluster == First.Cluster && !C.isPersistent() &&
            C.Micros <= Allowed &&
            (First.Micros < ShortMicros ||
             (C.BlocksPerSM * 4 >= First.BlocksPerSM * 3 &&
              (C.Micros < ShortMicros ||
               First.BlocksPerSM * 4 >= C.BlocksPerSM * 3))))
          return J->Chosen = &C, true;
      return false;
    };
    auto Open = llvm::MutableArrayRef(Launches).take_back(OpenLaunches);
    auto *Found = llvm::find_if(Open, Shares);
    (Found == Open.end() ? Launches.emplace_back() : *Found).push_back(J);
    assumeFor(*J);
  }
  for (ArrayRef<Job *> Parts : Launches)
    if (Error Err = write(Parts))
      return Err;
  return Error::success();
}

Error AutoScheduler::run() {
  const Graph &G = S.graph();
  for (const Input &I : G.Inputs)
    Alignments[I.Value] = I.Alignment;
  for (const Output &O : G.Outputs) {
    Alignments[O.Value] =
        O.Updates ? G.Inputs[*O.Updates].Alignment : O.Alignment;
    if (O.Updates)
      InPlace.insert_range(std::array{O.Value, G.Inputs[*O.Updates].Value});
  }
  auto IsWindow = [&](ValueId V) { return S.isWindow(V); };
  auto Check = std::bind_front(&AutoScheduler::checkMerge, this);
  Segmentation Cut =
      segment({G, StridesOf, IsWindow, S.sizes(), Refused, FixedOrder, Check});
  IsRead = std::move(Cut.IsRead);
  Done.Cuts = std::move(Cut.Cuts);

  for (ArrayRef<Segment> Rest = Cut.Segments; !Rest.empty();) {
    ArrayRef<Segment> Level = Rest.take_while(
        [&](const Segment &Next) { return Next.Level == Rest[0].Level; });
    Rest = Rest.drop_front(Level.size());
    std::deque<Job> Jobs, Finishes;
    for (const Segment &Next : Level)
      if (G[Next.Results[0]].Opcode == Op::Matmul)
        Out.run("kernel", StringRef(S.name(Next.Results[0])));
      else if (Error Err = analyse(Jobs.emplace_back(), Next.Results))
        return Refused.add(Jobs.back().F, std::move(Err));
    findCompany(Jobs);
    for (Job &J : Jobs)
      if (Error Err = choose(J, /*MaySplit=*/true))
        return Refused.add(J.F, std::move(Err));
    if (Error Err = writeLevel(Jobs))
      return Err;

    // One fragment finishes a job's reductions across the grid if it can.
    // Otherwise each gets its own.
    for (Job &J : Jobs) {
      llvm::erase_if(J.Results, [&](ValueId V) { return S.isStored(V); });
      if (J.Results.empty())
        continue;
      Done.Cuts.push_back({J.Results[0],
                           "it is reduced across the grid, and a second kernel "
                           "combines the blocks' results"});
      if (!llvm::errorToBool(prepareFinish(Finishes.emplace_back(), J.Results)))
        continue;
      Finishes.pop_back();
      for (ValueId V : J.Results)
        if (Error Err = prepareFinish(Finishes.emplace_back(), V))
          return Refused.add(J.F, std::move(Err));
    }
    if (Error Err = writeLevel(Finishes))
      return Err;
  }
  return Out.takeError();
}

Expected<AutoSchedule>
weft::scheduleAutomatically(const Graph &G, Guards Sizes, const Target &T,
                            bool AliasViews, unsigned Candidate,
                            Refusals &Refused, TilingFilter Filter,
                            bool FixedOrder) {
  classifySizes(G, Sizes);
  // A new assumption can simplify the graph, so the schedule starts over with
  // it.
  for (;;) {
    AutoSchedule Done{Schedule(G, Sizes, AliasViews)};
    size_t Assumed = Sizes.conditions().size();
    for (const Condition &C : Sizes.conditions())
      Done.Result.Commands.push_back(
          {"assume", {{.Kind = Argument::Test, .Holds = C}}});
    Error Err =
        AutoScheduler{Done, Sizes, T, Candidate, Refused, Filter, FixedOrder}
            .run();
    if (Sizes.conditions().size() == Assumed)
      return Err ? Expected<AutoSchedule>(std::move(Err)) : std::move(Done);
    llvm::consumeError(std::move(Err));
  }
}
