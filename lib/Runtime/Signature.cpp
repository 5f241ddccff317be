//===- Signature.cpp - Matching a call's tensors to a graph ---------------===//
#include "Signature.h"
#include "weft/Support/Limits.h"
#include "llvm/ADT/StringExtras.h"
#include <set>

using namespace weft;

static std::string describeSymbols(ArrayRef<Expr> Of,
                                   const SymbolValues &Sizes) {
  std::set<std::string> Parts;
  for (const Expr &E : Of)
    E.forEachSymbol([&](const Atom &A) {
      if (auto Found = Sizes.find(A.Name); Found != Sizes.end())
        Parts.insert(A.Name + " = " + std::to_string(Found->second));
    });
  return Parts.empty() ? "" : " with " + llvm::join(Parts, ", ");
}

std::string weft::describeSizes(const Condition &C, const SymbolValues &Sizes) {
  return C.str() + ", which is false" + describeSymbols(C.Value, Sizes);
}

int64_t weft::strideOf(const TensorRef &T, unsigned Axis) {
  if (T.Strides)
    return T.Strides[Axis];
  return llvm::product_of(T.extents().drop_front(Axis + 1), uint64_t(1));
}

Module Binding::apply(Module M) const {
  for (auto [I, L] : llvm::zip(M.Function.Inputs, Inputs)) {
    I.Strides = L.Strides;
    I.Alignment = L.Alignment;
  }
  for (auto [O, L] : llvm::zip(M.Function.Outputs, Outputs))
    if (!O.Updates) {
      O.Strides = L.Strides;
      O.Alignment = L.Alignment;
    }
  return M;
}

std::string Binding::describeLayouts() const {
  std::string Text;
  for (const Layout &L : llvm::concat<const Layout>(Inputs, Outputs))
    Text += shapeText(L.Strides) + "/" + std::to_string(L.Alignment) + " ";
  return Text;
}

Signature::Signature(const Graph &G) : G(G) {
  // The simplifier has relied on each symbol's range.
  std::set<std::string> Unknown;
  G.forEachSymbol([&](const Atom &A) {
    if (!Unknown.insert(A.Name).second)
      return;
    Expr Any = Expr::symbol(A.Name, -Expr::Infinity);
    if (A.Lowest > -Expr::Infinity)
      Conditions.push_back(Condition::lessEqual(A.Lowest, Any));
    if (A.Highest < Expr::Infinity)
      Conditions.push_back(Condition::lessEqual(Any, A.Highest));
  });
  llvm::append_range(Conditions, G.Requirements);
  // No kernel checks an index into an empty axis, as it has nothing to access.
  FirstOfIndices = Conditions.size();
  for (auto [N, Uses] : llvm::zip_equal(G.nodes(), countUses(G)))
    if (Uses && N.Opcode == Op::WrapIndex && N.Offsets[0].min() < 1)
      Conditions.push_back(
          Condition::lessEqual(minimum(product(N.Extents), 1), N.Offsets[0]));

  // An extent or a stride settles a symbol if it is linear in that one, and has
  // no other that is unknown.
  auto IsUnknown = [&](const Atom &A) { return Unknown.contains(A.Name); };
  auto Solve = [&](Definition::KindTy Kind, unsigned Index,
                   ArrayRef<Expr> List) {
    for (auto [Axis, E] : llvm::enumerate(List))
      for (const Term &T : E.terms()) {
        if (T.Of->Kind != Atom::Symbol || !IsUnknown(*T.Of))
          continue;
        Expr Rest = E - Expr::of(T);
        if (Rest.mentions(IsUnknown))
          break;
        Expr Scaled = Expr::unknown(Definitions.size()) - Rest;
        Definitions.push_back(
            {Kind, Index, unsigned(Axis), T.Of->Name,
             (T.Coefficient < 0 ? -Scaled : Scaled) / std::abs(T.Coefficient),
             /*IsDeclared=*/true});
        Unknown.erase(T.Of->Name);
      }
  };
  for (bool UseStrides : {false, true})
    for (size_t Left = 0; Left != Unknown.size() && !Unknown.empty();) {
      Left = Unknown.size();
      for (auto [Index, I] : llvm::enumerate(G.Inputs)) {
        Solve(Definition::Extent, Index, G[I.Value].Extents);
        if (UseStrides && I.Strides)
          Solve(Definition::InputStride, Index, *I.Strides);
      }
    }

  Free.assign(Unknown.begin(), Unknown.end());
  for (auto [Index, Name] : llvm::enumerate(Free))
    Definitions.push_back({Definition::Size, unsigned(Index), 0, Name,
                           Expr::unknown(Definitions.size()),
                           /*IsDeclared=*/true});
}

std::string Signature::nameOf(bool IsOutput, unsigned Index) const {
  return IsOutput ? "output " + std::to_string(Index)
                  : "input '" + G.Inputs[Index].Name + "'";
}

Error Signature::checkTypes(const Arguments &Args) const {
  if (Args.Inputs.size() != G.Inputs.size())
    return invalidArgument("'" + G.Name + "' takes " + Twine(G.Inputs.size()) +
                           " inputs, not " + Twine(Args.Inputs.size()));
  if (!Args.Outputs.empty() && Args.Outputs.size() != G.Outputs.size())
    return invalidArgument("'" + G.Name + "' has " + Twine(G.Outputs.size()) +
                           " outputs, not " + Twine(Args.Outputs.size()));
  if (Args.Sizes.size() != Free.size())
    return invalidArgument("'" + G.Name + "' takes " + Twine(Free.size()) +
                           " sizes that no input determines, [" +
                           llvm::join(Free, ", ") + "], not " +
                           Twine(Args.Sizes.size()));

  auto Check = [&](bool IsOutput, unsigned Index, const TensorRef &T,
                   const Node &N) -> Error {
    if (T.Type != N.Type)
      return invalidArgument(nameOf(IsOutput, Index) + " must be " +
                             weft::nameOf(N.Type) + ", not " +
                             weft::nameOf(T.Type));
    if (T.Rank != N.rank())
      return invalidArgument(nameOf(IsOutput, Index) + " must have rank " +
                             Twine(N.rank()) + ", not " + Twine(T.Rank));
    if (T.Rank && !T.Extents)
      return invalidArgument(nameOf(IsOutput, Index) + " has no shape");
    return Error::success();
  };
  for (auto [Index, T] : llvm::enumerate(Args.Inputs))
    if (Error Err = Check(false, Index, T, G[G.Inputs[Index].Value]))
      return Err;
  for (auto [Index, T] : llvm::enumerate(Args.Outputs)) {
    const Output &O = G.Outputs[Index];
    if (!O.Updates) {
      if (Error Err = Check(true, Index, T, G[O.Value]))
        return Err;
    } else if (T.Data && T.Data != Args.Inputs[*O.Updates].Data) {
      return invalidArgument(nameOf(true, Index) + " updates " +
                             nameOf(false, *O.Updates) +
                             ", so it must be that tensor");
    }
  }
  return Error::success();
}

namespace weft {
/// The state of one Signature::bind().
struct Binder {
  /// A tensor of the call, and the input or output that it is given for.
  struct Port : TensorRef {
    bool IsOutput;
    unsigned Index;
  };

  const Signature &S;
  const Arguments &Args;
  Binding B;

  Expected<Binding> run();
  /// Infinity on overflow.
  int64_t valueOf(const Expr &E) const;
  bool hasStrides(const TensorRef &T, ArrayRef<Expr> Strides) const;
  std::string defineStride(const Port &T, unsigned Axis, int64_t Value,
                           int64_t Sign);
  Expr freshStride(const Port &T, unsigned Axis, int64_t Value);
  Shape anyStrides(const Port &T);
  void forgetAlignment();
  Shape inferStrides(const Port &T, ArrayRef<Expr> Extents);
  Error checkShape(const Port &T, ArrayRef<Expr> Extents) const;
  Expected<Layout> layoutOf(const Port &T, const auto &Declared);
};
} // namespace weft

int64_t Binder::valueOf(const Expr &E) const {
  Expr Value = E.substitute([&](const Atom &A) { return B.Sizes.at(A.Name); });
  return Value.overflowed() ? Expr::Infinity : Value.constant();
}

bool Binder::hasStrides(const TensorRef &T, ArrayRef<Expr> Strides) const {
  return isEmpty(T) || llvm::all_of(llvm::seq(T.Rank), [&](unsigned Axis) {
           return T.Extents[Axis] == 1 ||
                  strideOf(T, Axis) == valueOf(Strides[Axis]);
         });
}

/// A new symbol for \p Sign times a stride, which is \p Value in this call.
std::string Binder::defineStride(const Port &T, unsigned Axis, int64_t Value,
                                 int64_t Sign) {
  std::string Name = (Twine(T.IsOutput ? "out" : "in") + Twine(T.Index) +
                      "_stride" + Twine(Axis))
                         .str();
  while (!B.Sizes.try_emplace(Name, Value * Sign).second)
    Name += '_';
  B.Definitions.push_back(
      {T.IsOutput ? Definition::OutputStride : Definition::InputStride, T.Index,
       Axis, Name, Expr::unknown(B.Definitions.size()) * Sign});
  return Name;
}

Expr Binder::freshStride(const Port &T, unsigned Axis, int64_t Value) {
  int64_t Sign = Value < 0 ? -1 : 1;
  Expr Stride = Expr::symbol(defineStride(T, Axis, Value, Sign));
  // Strides of 0 and 1 get kernels of their own, which are much faster.
  B.Conditions.push_back(Condition::lessEqual(2, Stride));
  return Stride * Sign;
}

Shape Binder::anyStrides(const Port &T) {
  Shape Strides;
  for (unsigned Axis = 0; Axis < T.Rank; ++Axis) {
    // A stride that addresses nothing may be any number, so it is no hint.
    int64_t Value = isEmpty(T) || T.Extents[Axis] == 1 ? int64_t(T.Rank - Axis)
                                                       : strideOf(T, Axis);
    std::string Name = defineStride(T, Axis, Value, /*Sign=*/1);
    B.Open[Name] = {Value, /*Unconstrained=*/true};
    Strides.push_back(Expr::symbol(Name, -Expr::Infinity));
  }
  return Strides;
}

/// If one input is not aligned to its element size, the code allows that for
/// all inputs that it only reads. Otherwise each combination of misaligned
/// inputs would need a compilation.
void Binder::forgetAlignment() {
  if (llvm::none_of(llvm::zip_equal(B.Inputs, Args.Inputs), [](auto Pair) {
        return std::get<0>(Pair).Alignment < sizeOf(std::get<1>(Pair).Type);
      }))
    return;
  for (auto [Index, L] : llvm::enumerate(B.Inputs))
    if (!S.G.isUpdated(Index))
      L.Alignment = 1;
}

Shape Binder::inferStrides(const Port &T, ArrayRef<Expr> Extents) {
  Shape Strides = denseStrides(Extents);
  if (hasStrides(T, Strides))
    return Strides;
  auto Order = llvm::to_vector(llvm::seq(T.Rank));
  auto Key = [&](unsigned Axis) {
    return std::tuple(std::abs(strideOf(T, Axis)), T.Extents[Axis] > 1, ~Axis);
  };
  llvm::sort(Order, [&](unsigned X, unsigned Y) { return Key(X) < Key(Y); });
  bool Static = B.Layouts == LayoutRule::Exact &&
                llvm::all_of(Extents, std::mem_fn(&Expr::isConstant));

  // From the innermost axis outwards, each stride either continues the dense
  // layout or is a new constant or symbol.
  Expr Dense = 1;
  for (unsigned Axis : Order) {
    int64_t Stride = strideOf(T, Axis);
    if (T.Extents[Axis] == 1)
      Strides[Axis] = Dense;
    else if (std::abs(Stride) == valueOf(Dense))
      Strides[Axis] = Stride < 0 ? -Dense : Dense;
    else if (Static || std::abs(Stride) <= 1)
      Strides[Axis] = Stride;
    else
      Strides[Axis] = freshStride(T, Axis, Stride);
    if (int64_t Value = valueOf(Strides[Axis]))
      Dense = (Value < 0 ? -Strides[Axis] : Strides[Axis]) * Extents[Axis];
  }
  return Strides;
}

Error Binder::checkShape(const Port &T, ArrayRef<Expr> Extents) const {
  ArrayRef<int64_t> Given = T.extents();
  for (auto [Actual, Wanted] : llvm::zip_equal(Given, Extents))
    if (Actual < 0 || Actual != valueOf(Wanted))
      return invalidArgument(S.nameOf(T.IsOutput, T.Index) + " has the shape " +
                             shapeText(Shape(Given)) + ", but must have " +
                             shapeText(Extents) +
                             describeSymbols(Extents, B.Sizes));
  double Elements = 1, Reach = 0;
  for (auto [Axis, Extent] : llvm::enumerate(Given)) {
    Elements *= std::max<double>(Extent, 1);
    if (!isEmpty(T))
      Reach += std::abs(double(strideOf(T, Axis))) * double(Extent - 1);
  }
  if (std::max(Elements, Reach) > double(limits::Elements))
    return limitExceeded(S.nameOf(T.IsOutput, T.Index) + " of shape " +
                         shapeText(Shape(Given)) + " spans more than 2^" +
                         Twine(llvm::Log2_64(limits::Elements)) + " elements");
  return Error::success();
}

Expected<Layout> Binder::layoutOf(const Port &T, const auto &Declared) {
  const Shape &Extents = S.G[Declared.Value].Extents;
  if (Error Err = checkShape(T, Extents))
    return Err;
  unsigned Alignment =
      llvm::MinAlign(reinterpret_cast<uint64_t>(T.Data), Declared.Alignment);
  // A call may have other strides than the declared ones, unless those give a
  // symbol its value.
  bool Required =
      !T.IsOutput && Declared.Strides &&
      llvm::any_of(S.Definitions, [&](const Definition &D) {
        return D.Kind == Definition::InputStride && D.Index == T.Index;
      });
  if (B.Layouts == LayoutRule::Any) {
    Alignment = std::min(Alignment, sizeOf(T.Type));
    if (!Required)
      return Layout{anyStrides(T), Alignment};
  }
  if (Declared.Strides && hasStrides(T, *Declared.Strides))
    return Layout{*Declared.Strides, Alignment};
  if (Required)
    return invalidArgument(S.nameOf(T.IsOutput, T.Index) +
                           " must have the strides " +
                           shapeText(*Declared.Strides));
  return Layout{inferStrides(T, Extents), Alignment};
}

Expected<Binding> Binder::run() {
  B.Definitions = S.Definitions;
  B.Conditions = S.Conditions;
  for (const Definition &D : S.Definitions) {
    int64_t Found = D.Kind == Definition::Size ? Args.Sizes[D.Index]
                    : D.Kind == Definition::Extent
                        ? Args.Inputs[D.Index].Extents[D.Axis]
                        : strideOf(Args.Inputs[D.Index], D.Axis);
    // A definition's one variable has the definition's position as its id.
    Expr Variable = Expr::unknown(&D - S.Definitions.data());
    B.Sizes[D.Symbol] = valueOf(D.Value.substitute(Variable, Found));
  }

  B.Inputs.resize(Args.Inputs.size());
  for (auto [Index, T] : llvm::enumerate(Args.Inputs))
    if (const Input &I = S.G.Inputs[Index]; !I.OnHost)
      if (Error Err = layoutOf({T, /*IsOutput=*/false, unsigned(Index)}, I)
                          .moveInto(B.Inputs[Index]))
        return Err;
  if (B.Layouts == LayoutRule::Any)
    forgetAlignment();
  Guards Values(B.Sizes);
  for (auto [Index, C] : llvm::enumerate(S.Conditions)) {
    if (Values.holds(C))
      continue;
    if (Index >= S.FirstOfIndices)
      return makeError(ErrorCode::IndexOutOfRange,
                       "a gather or scatter in '" + S.G.Name +
                           "' has an index into an empty axis" +
                           describeSymbols(C.Value, B.Sizes));
    std::string Need = "'" + S.G.Name + "' needs " + describeSizes(C, B.Sizes);
    auto R = llvm::find(S.G.Requirements, C);
    return R == S.G.Requirements.end()
               ? invalidArgument(Need)
               : locate(invalidArgument(R->Reason + "; " + Need), R->Where);
  }
  B.Outputs.resize(Args.Outputs.size());
  for (auto [Index, T] : llvm::enumerate(Args.Outputs))
    if (const Output &O = S.G.Outputs[Index]; !O.Updates)
      if (Error Err = layoutOf({T, /*IsOutput=*/true, unsigned(Index)}, O)
                          .moveInto(B.Outputs[Index]))
        return Err;
  return std::move(B);
}

Expected<Binding> Signature::bind(const Arguments &Args,
                                  LayoutRule Layouts) const {
  return Binder{*this, Args, {Layouts}}.run();
}
