//===- WriteTiling.h - A tiling as schedule commands ----------------------===//
#ifndef WEFT_LIB_AUTOSCHEDULE_WRITETILING_H
#define WEFT_LIB_AUTOSCHEDULE_WRITETILING_H

#include "weft/AutoSchedule/ProductTiling.h"
#include "weft/Schedule/Schedule.h"
#include "weft/Trace/Builder.h"

namespace weft {
/// Builds commands from plain C++ values and applies them, until one fails.
class CommandWriter {
public:
  explicit CommandWriter(Schedule &S) : S(S) {}
  Schedule &S;

  static Argument argument(const Argument &A) { return A; }
  static Argument argument(const Expr &E) { return integerArgument(E); }
  static Argument argument(StringRef Name) { return wordArgument(Name); }
  template <typename T>
  static Argument argument(const llvm::SmallVectorImpl<T> &Items) {
    Argument List{Argument::List};
    for (const T &Item : Items)
      List.Items.push_back(argument(Item));
    return List;
  }
  template <typename T>
  static Argument named(StringRef Keyword, const T &Value) {
    Argument A = argument(Value);
    A.Keyword = Keyword;
    return A;
  }

  template <typename... Ts> void run(StringRef Name, const Ts &...Values) {
    apply({Name.str(), {argument(Values)...}});
  }
  /// Runs a command on a list of tensors, unless that is empty.
  void runOnAll(StringRef Name, const SmallVector<std::string> &Tensors) {
    if (!Tensors.empty())
      run(Name, Tensors);
  }
  /// Runs a command that makes a tensor, and returns its name.
  template <typename... Ts>
  std::string make(StringRef Name, const std::string &From, StringRef Suffix,
                   const Ts &...Values) {
    std::string Result = S.freshName(StringRef(From).ltrim('_').str().insert(
                                         0, From.starts_with('_') ? "t" : "") +
                                     Suffix.str());
    apply({Name.str(), {argument(From), argument(Values)...}, Result});
    return Result;
  }
  Error takeError() {
    return Failure.empty() ? Error::success()
                           : makeError(ErrorCode::Internal, Failure);
  }

private:
  std::string Failure;
  void apply(const Command &C) {
    if (Failure.empty())
      if (Error Err = S.apply(C))
        Failure = llvm::toString(std::move(Err));
  }
};

/// Transforms one tensor, and remembers the slot that each loop is to fill.
class LoopWriter {
public:
  LoopWriter(CommandWriter &Out, std::string Name)
      : Name(std::move(Name)), Out(Out) {}
  std::string Name;
  SmallVector<std::pair<unsigned, Expr>, 8> Loops;

  int64_t find(unsigned Which) const {
    return llvm::find_if(Loops, [&](auto &L) { return L.first == Which; }) -
           Loops.begin();
  }
  bool has(unsigned Which) const { return find(Which) < int64_t(Loops.size()); }
  /// The extent of the loop in the slot \p Which, or 1 if there is none.
  Expr extent(unsigned Which) const {
    return has(Which) ? Loops[find(Which)].second : 1;
  }
  void rename(unsigned From, unsigned To) {
    if (has(From))
      Loops[find(From)].first = To;
  }

  /// Splits an inner loop \p Low of \p Size off \p From. If that would leave
  /// nothing, it renames \p From instead, unless \p KeepOuter is set.
  void split(unsigned From, const Expr &Size, unsigned Low,
             bool KeepOuter = false) {
    if (!has(From) || Size == 1)
      return;
    int64_t At = find(From);
    Expr &Extent = Loops[At].second;
    if (Extent == Size && !KeepOuter)
      return rename(From, Low);
    Out.run("split", Name, At, Size);
    Extent = exactDiv(Extent, Size).value_or(ceilDiv(Extent, Size));
    Loops.insert(Loops.begin() + At + 1, {Low, Size});
  }

  /// Gives the slot \p Which a loop of one iteration, if it has none.
  void ensure(unsigned Which) {
    if (has(Which))
      return;
    Out.run("split", Name, int64_t(Loops.size() - 1), Expr(1));
    Loops.push_back({Which, 1});
  }

  /// Takes exactly \p Size iterations off \p From, be they idle.
  void deal(unsigned From, int64_t Size, unsigned To) {
    if (Size > 1)
      ensure(From);
    split(From, Size, To);
  }

  /// Takes as many as there are, up to \p Most.
  void unroll(unsigned From, int64_t Most, unsigned To) {
    split(From, std::min(Most, extent(From).max()), To);
  }

  void align(unsigned Which, int64_t To, const Expr &Pitch) {
    Out.run("align", Name, find(Which), To, Pitch);
    Expr &Extent = Loops[find(Which)].second;
    Extent = Extent + To - 1;
  }

  /// Starts with one loop for each factor of \p V, in the slot \p First plus
  /// that factor. Axes of one element get the slot \p Unit.
  void splitIntoFactors(const Fragment &F, const IdModel &Ids, ValueId V,
                        unsigned First, unsigned Unit) {
    for (auto [Axis, Extent] : llvm::enumerate(rootShape(F.Nodes, V))) {
      FactorList Factors = Ids.factors(V, Axis);
      Loops.push_back({Factors.empty() ? Unit : First + Factors[0], Extent});
      for (Factor X :
           llvm::reverse(ArrayRef(Factors).drop_front(!Factors.empty())))
        split(First + Factors[0], Ids.extent(X), First + X);
    }
  }

  /// Gives the tensor \p Other these loops, and returns its writer.
  LoopWriter copyTo(const std::string &Other) const {
    LoopWriter W = *this;
    W.Name = Other;
    if (Other != Name)
      Out.run("set_loop_domain", Other, Out.named("like", Name));
    return W;
  }

  /// Sorts the loops by \p Rank, or else by their slots.
  void arrange(llvm::function_ref<size_t(unsigned)> Rank = std::identity()) {
    AxisList Order = axisRange(0, Loops.size());
    std::ranges::stable_sort(Order, {},
                             [&](int64_t At) { return Rank(Loops[At].first); });
    if (!llvm::is_sorted(Order))
      Out.run("reorder", Name, Order);
    Loops = llvm::map_to_vector(Order, [&](int64_t At) { return Loops[At]; });
  }

  /// Merges the loop at the position \p At with the next.
  void mergeAt(int64_t At) {
    Out.run("merge", Name, At);
    Loops[At].second = Loops[At].second * Loops[At + 1].second;
    Loops.erase(Loops.begin() + At + 1);
  }

  /// Merges neighbouring loops that have the same slot.
  void mergeEquals() {
    for (size_t At = 0; At < Loops.size(); ++At)
      while (At + 1 < Loops.size() && Loops[At].first == Loops[At + 1].first)
        mergeAt(At);
  }

  /// Merges the loop \p Second into \p First, which it must follow once the
  /// loops are sorted. Either may be missing.
  void merge(unsigned First, unsigned Second) {
    arrange();
    if (has(First) && has(Second))
      return mergeAt(find(First));
    rename(Second, First);
  }

  /// Sorts the loops by their slots, and gives each its kind.
  void parallelize(LoopKind (*KindOf)(unsigned)) {
    arrange();
    for (auto [At, L] : llvm::enumerate(Loops)) {
      LoopKind Kind = KindOf(L.first);
      if (Kind != LoopKind::Serial && L.second != 1)
        Out.run("parallelize", Name, int64_t(At), nameOf(Kind));
    }
  }

private:
  CommandWriter &Out;
};

/// Schedules the current part, whose values are \p F, as \p C says. With
/// \p Backwards its blocks start at the end of the tensors.
void writeTiling(CommandWriter &Out, const Fragment &F, const Frame &Loops,
                 const Tiling &C, bool Backwards);
/// Schedules the current part, whose values are \p F, as \p C says.
void writeProductTiling(CommandWriter &Out, const Fragment &F,
                        const Frame &Loops, const ProductTiling &C);
} // namespace weft

#endif // WEFT_LIB_AUTOSCHEDULE_WRITETILING_H
