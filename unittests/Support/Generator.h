//===- Generator.h - The state behind randomProgram() ---------------------===//
#ifndef WEFT_UNITTESTS_SUPPORT_GENERATOR_H
#define WEFT_UNITTESTS_SUPPORT_GENERATOR_H

#include "Support/RandomProgram.h"
#include "llvm/ADT/StringExtras.h"

namespace weft::generator {
using std::string;

inline string text(const Expr &E) { return E.str(); }
inline string text(const string &S) { return S; }
template <typename Range> string list(const Range &Items) {
  return "[" +
         llvm::join(
             llvm::map_range(Items, [](const auto &X) { return text(X); }),
             ", ") +
         "]";
}

/// "{}" in \p Pattern stands for the next of \p Parts.
inline string fill(StringRef Pattern, std::initializer_list<string> Parts) {
  string Text;
  for (const string &Part : Parts) {
    auto [Before, After] = Pattern.split("{}");
    Text += Before.str() + Part;
    Pattern = After;
  }
  return Text + Pattern.str();
}

struct Value {
  string Name;
  DType Type;
  Shape Extents;
  /// Of its loop domain, roughly.
  int64_t Loops = 0;

  int64_t rank() const { return Extents.size(); }
};

class Generator {
public:
  Generator(uint64_t Seed, bool Scheduled)
      : State(mixHash(Seed, Scheduled)), Scheduled(Scheduled) {}
  ProgramText run();
  ProgramText runProducts();

private:
  // Every draw is a statement of its own, or in a braced list, so that a seed
  // means the same under any compiler.
  int64_t below(int64_t Count) {
    return (State = mixHash(State, 1)) % std::max<int64_t>(Count, 1);
  }
  bool chance(int Percent) { return below(100) < Percent; }
  template <typename T> T pick(std::initializer_list<T> Choices) {
    return Choices.begin()[below(Choices.size())];
  }
  string word(StringRef Choices);
  int64_t valueOf(const Expr &E) const { return Guards(P.Sizes).hint(E); }

  // RandomProgram.cpp
  DType type();
  Expr extent();
  Shape shape();
  AxisList permutation(int64_t Rank);
  string axes(int64_t Rank);
  Shape strides(ArrayRef<Expr> Extents, bool MayReverse, bool MayOverlap);
  Value input(DType Type, ArrayRef<Expr> Extents);
  Value value();
  string partner(const Value &X, DType Type, bool Literal = true);
  string counted(const Expr &Extent);
  string indices(ArrayRef<Expr> Extents, const Expr &Bound);

  string elementwise(const Value &X);
  string subscript(const Value &X);
  string reshape(const Value &X);
  string resize(const Value &X);
  string view(const Value &X);
  string scan(const Value &X);
  string reduction(const Value &X);
  string sorting(const Value &X);
  string indexing(const Value &X);
  string creation(const Value &X);
  string matmul(const Value &X);
  bool addStatement(const std::optional<Value> &Operand = std::nullopt);
  void addRewrite();
  void addResults();

  // RandomProducts.cpp
  /// Adds a statement that must be valid.
  Value define(StringRef Pattern, std::initializer_list<string> Parts);
  Expr size(StringRef Symbol, std::initializer_list<int64_t> Choices);
  Value converted(const Value &X, DType Type);
  Value disturbed(const Value &X);
  Value stored(DType Type, const Shape &Extents);
  Value codes(const Shape &Extents, int64_t Axis);
  Value blocksOfNibbles(const Expr &Columns, const Expr &Depth);
  Value weights(DType Type, const Expr &Depth, const Expr &Columns);
  Value activations(DType Type, const Shape &Extents);
  Value rotated(const Value &Given);
  Value cached(const Value &New, int64_t Axis, const Expr &Length);
  Value cache(const Shape &Heads, const Expr &Tokens, const Expr &Width,
              int Form, const string &Pages);
  string mask(const Value &S);
  void addEpilogue(Value Y, int Steps);
  void addLinear();
  void addGroupSums();
  void addAttention();
  void drawProducts();

  // RandomSchedule.cpp
  void addLoopCommand(Value &T);
  void addTensor(const string &Command, Value T, const string &Rest = "");
  void addKernelCommand(const Value &T);
  void addCommand();
  void addFetch();
  void addPartialReduction();
  void addDisable();
  void addSchedule();
  void addTensorized();

  uint64_t State;
  bool Scheduled;
  /// The most elements of a tensor, and the type that most inputs have.
  int64_t Budget = 0;
  DType Usual = DType::F32;
  bool Symbolic = false, OddLayouts = false, Products = false;
  /// Whether the products are large enough for staged instructions.
  bool Large = false;
  ProgramText P;
  std::vector<Value> Values;
  /// The values from here on were made by schedule commands.
  size_t FirstMade = 0;
  std::vector<string> ReadOnly;
  /// The results that overwrite caches.
  std::vector<string> Updates;
  /// The leading axes of weights, and the indices that gather them, if any do.
  Shape WeightBatch;
  string Experts;
};
} // namespace weft::generator

#endif // WEFT_UNITTESTS_SUPPORT_GENERATOR_H
