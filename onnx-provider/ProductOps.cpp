//===- ProductOps.cpp - Matmuls, Einsum and attention ---------------------===//
#include "OpTable.h"
#include <cmath>

using namespace weft;
using namespace weft::onnx;

static Value matMul(Tracer &T) { return matmul(T[0], T[1]); }

static Value gemm(Tracer &T) {
  auto Scaled = [&](const Tensor &X, const char *Name) {
    double Factor = T->real(Name, 1);
    return Factor == 1 ? X : asReal(X) * Factor;
  };
  Tensor Y = Scaled(matmul(T->integer("transA", 0) ? transpose(T[0]) : T[0],
                           T->integer("transB", 0) ? transpose(T[1]) : T[1]),
                    "alpha");
  return T.has(2) && T->real("beta", 1) != 0 ? Y + Scaled(T[2], "beta") : Y;
}

// Einsum

namespace {
/// A tensor with a letter for each axis. Those of an ellipsis have the codes
/// from 1 up, counted from the right.
struct Term {
  Tensor Of;
  std::string Letters;

  /// Sums the axes that \p Order lacks, and sorts the others by it.
  Tensor arrange(const std::string &Order) const {
    Integers Axes, Summed;
    for (char C : Order)
      Axes.push_back(Letters.find(C));
    for (size_t D = 0; D < Letters.size(); ++D)
      if (Order.find(Letters[D]) == Order.npos) {
        Summed.push_back(Axes.size());
        Axes.push_back(D);
      }
    return sum(transpose(Of, Axes), Summed, false, Of.dtype());
  }
};
} // namespace

/// The letters of \p From that \p Other has, or else those that it lacks.
static std::string filter(std::string From, const std::string &Other,
                          bool Has = true) {
  std::erase_if(From,
                [&](char C) { return (Other.find(C) != Other.npos) != Has; });
  return From;
}

static std::string expandEllipsis(std::string Letters, size_t Count) {
  std::string Codes;
  while (Count)
    Codes += char(Count--);
  size_t At = Letters.find("...");
  return At == Letters.npos ? Letters : Letters.replace(At, 3, Codes);
}

static Term readTerm(Tracer &T, size_t Input, const std::string &Letters) {
  Term X{T[Input], Letters};
  size_t Rank = T.rank(X.Of);
  if (Letters.size() <= Rank + 3)
    X.Letters = expandEllipsis(Letters, Rank + 3 - Letters.size());
  if (X.Letters.size() != Rank || X.Letters.find('.') != X.Letters.npos)
    throw Failure("'" + Letters + "' does not fit a tensor of rank " +
                  std::to_string(Rank));
  for (size_t D = 0; D < X.Letters.size();) {
    char C = X.Letters[D];
    size_t Twin = X.Letters.rfind(C);
    if (Twin == D) {
      ++D;
      continue;
    }
    X.Of = diagonal(X.Of, 0, D, Twin);
    X.Letters.erase(Twin, 1).erase(D, 1) += C;
  }
  return X;
}

/// The product of two terms as one matmul, with only the \p Needed letters.
static Term contract(const Term &A, const Term &B, const std::string &Needed,
                     const std::map<char, Size> &Extents) {
  std::string Both = filter(A.Letters, B.Letters);
  std::string Batch = filter(Both, Needed), Depth = filter(Both, Needed, false);
  std::string Rows = filter(filter(A.Letters, Both, false), Needed);
  std::string Columns = filter(filter(B.Letters, Both, false), Needed);
  auto ShapeOf = [&](const std::string &Letters) {
    Shape Result;
    for (char C : Letters)
      Result.push_back(Extents.at(C));
    return Result;
  };
  auto Matrices = [&](const Term &X, const std::string &Down,
                      const std::string &Across) {
    Shape Merged = ShapeOf(Batch);
    Merged.push_back(productOf(ShapeOf(Down)));
    Merged.push_back(productOf(ShapeOf(Across)));
    return reshape(X.arrange(Batch + Down + Across), Merged);
  };
  std::string Letters = Batch + Rows + Columns;
  return {reshape(matmul(Matrices(A, Rows, Depth), Matrices(B, Depth, Columns)),
                  ShapeOf(Letters)),
          Letters};
}

static Value einsum(Tracer &T) {
  std::string Equation = filter(T->text("equation", ""), " ", false), All;
  size_t Arrow = Equation.find("->");
  std::string Left = Equation.substr(0, Arrow) + ",";
  std::vector<Term> Terms;
  std::map<char, Size> Extents;
  for (size_t Begin = 0, End; (End = Left.find(',', Begin)) != Left.npos;
       Begin = End + 1) {
    Term &X = Terms.emplace_back(
        readTerm(T, Terms.size(), Left.substr(Begin, End - Begin)));
    Shape Own = T.shape(X.Of);
    for (size_t D = 0; D < Own.size(); ++D)
      if (auto [At, IsNew] = Extents.emplace(X.Letters[D], Own[D]);
          !IsNew && T.equal(At->second, 1))
        At->second = Own[D];
    All += X.Letters;
  }
  if (Terms.size() != T->Inputs.size())
    throw Failure("the equation needs a term for each input");

  // Without an arrow, the result has the letters that occur once, sorted.
  std::string Wanted = "...";
  size_t Hidden = 0;
  for (const auto &[C, Extent] : Extents)
    if (C < ' ')
      ++Hidden;
    else if (std::count(Left.begin(), Left.end(), C) == 1)
      Wanted += C;
  Wanted = expandEllipsis(
      Arrow == Equation.npos ? Wanted : Equation.substr(Arrow + 2), Hidden);
  if (filter(Wanted, All) != Wanted)
    throw Failure("the result has a letter that no input has");

  for (Term &X : Terms) {
    Shape Whole;
    for (char C : X.Letters)
      Whole.push_back(Extents.at(C));
    X.Of = broadcastTo(X.Of, Whole);
  }
  Term Result = Terms[0];
  for (size_t I = 1; I < Terms.size(); ++I) {
    std::string Needed = Wanted;
    for (size_t Later = I + 1; Later < Terms.size(); ++Later)
      Needed += Terms[Later].Letters;
    Result = contract(Result, Terms[I], Needed, Extents);
  }
  return Result.arrange(Wanted);
}

// Attention

/// [batch, tokens, heads * width] as [batch, tokens, heads, width].
static Tensor splitHeads(Tracer &T, const Tensor &X, const char *Attribute) {
  Shape S = T.shape(X);
  int64_t Heads = T->integer(Attribute);
  return reshape(X, {S.at(0), S.at(1), Heads, floorDivide(S.at(2), Heads)});
}

static Value rotaryEmbedding(Tracer &T) {
  bool IsFlat = T.rank(T[0]) == 3;
  Tensor X = widen(IsFlat ? splitHeads(T, T[0], "num_heads") : T[0]);
  auto Table = [&](size_t I) {
    return expandDims(widen(T.has(3) ? take(T[I], T[3], 0) : T[I]),
                      IsFlat ? 2 : 1);
  };
  Shape Extents = T.shape(X);
  int64_t Width = T.fix(Extents.at(3)),
          Turned = T->integer("rotary_embedding_dim", 0);
  Turned = Turned ? Turned : Width;
  bool Interleaved = T->integer("interleaved", 0);
  Tensor A =
      X[{"...", Interleaved ? range(0, Turned, 2) : range(0, Turned / 2)}];
  Tensor B =
      X[{"...", Interleaved ? range(1, Turned, 2) : range(Turned / 2, Turned)}];
  Value Halves = {A * Table(1) - B * Table(2), A * Table(2) + B * Table(1)};
  Extents[3] = Turned;
  Tensor Y = Interleaved ? reshape(stack(Halves, -1), Extents)
                         : concatenate(Halves, -1);
  if (Turned < Width)
    Y = concatenate({Y, X[{"...", range(Turned)}]}, -1);
  return reshape(Y, T.shape(T[0]));
}

/// This is the form of which Weft makes one pass, skipping the keys that the
/// `where` excludes.
static Value attention(Tracer &T) {
  enum { Mask = 3, PastKeys, PastValues, Lengths };
  bool IsFlat = T.rank(T[0]) == 3;
  auto Heads = [&](size_t I, const char *Attribute) {
    return IsFlat ? swapaxes(splitHeads(T, T[I], Attribute), 1, 2) : T[I];
  };
  Tensor Q = Heads(0, "q_num_heads"), K = Heads(1, "kv_num_heads"),
         V = Heads(2, "kv_num_heads");
  Size Past = T.has(PastKeys) ? T.shape(T[PastKeys]).at(2) : 0;
  if (T.has(PastKeys)) {
    K = concatenate({T[PastKeys], K}, 2);
    V = concatenate({T[PastValues], V}, 2);
  }
  Shape S = T.shape(Q);
  Size Batch = S.at(0), Queries = S.at(2), Keys = T.shape(K).at(2);
  Size Groups = T.shape(K)[1], Width = T.shape(V).at(3);
  // The queries of all heads that share keys are the rows of one product.
  auto Grouped = [&](const Tensor &X, const Size &Columns) {
    return reshape(
        X, {Batch, Groups, floorDivide(S[1], Groups) * Queries, Columns});
  };
  Tensor Products =
      matmul(Grouped(widen(Q), S.at(3)), swapaxes(widen(K), 2, 3));
  double Scale =
      T->attribute("scale") ? T->real("scale", 0) : 1 / std::sqrt(T.fix(S[3]));
  Tensor Raw = reshape(Products, {Batch, S[1], Queries, Keys}) * Scale,
         Scores = Raw;
  if (double Cap = T->real("softcap", 0); Cap > 0)
    Scores = tanh(Scores / Cap) * Cap;

  std::optional<Tensor> Visible;
  auto Restrict = [&](const Tensor &Kept) {
    Visible = Visible ? *Visible & Kept : Kept;
  };
  if (T->integer("is_causal", 0))
    Restrict(arange(Keys) <= expandDims(arange(Past, Past + Queries), 1));
  if (T.has(Lengths))
    Restrict(arange(Keys) < along(T[Lengths], 0, 4));
  if (T.has(Mask)) {
    bool IsBool = T[Mask].dtype() == DType::Bool;
    Tensor M = IsBool ? T[Mask] : astype(T[Mask], Scores.dtype());
    Shape Own = T.shape(M);
    // From opset 24 on, a short mask hides the last keys.
    if (T->Version >= 24 && !Own.empty() && !T.equal(Own.back(), Keys)) {
      std::vector<Shape> Widths(Own.size(), Shape(2, 0));
      Widths.back()[1] = Keys - Own.back();
      if (T.less(Keys, Own.back()))
        throw Failure("the mask is longer than the keys");
      M = pad(M, Widths, IsBool ? 0 : -HUGE_VAL);
    }
    Restrict(IsBool ? M : M != -HUGE_VAL);
    Scores = IsBool ? Scores : Scores + M;
  }

  Tensor Weights =
      softmax(Visible ? where(*Visible, Scores, -HUGE_VAL) : Scores);
  Tensor Y = reshape(matmul(Grouped(astype(Weights, V.dtype()), Keys), V),
                     {Batch, S[1], Queries, Width});
  // A query that sees no key gives zeros.
  if (T.has(Mask) || T.has(Lengths)) {
    Tensor Sees = T.rank(*Visible) ? any(*Visible, -1, true) : *Visible;
    Y = where(Sees, Y, 0);
    Weights = where(Sees, Weights, 0);
  }
  if (IsFlat)
    Y = reshape(swapaxes(Y, 1, 2), {Batch, Queries, S[1] * Width});
  return {Y, K, V, T->integer("qk_matmul_output_mode", 0) ? Weights : Raw};
}

/// Releases of ONNX and ONNX Runtime give these cases different meanings.
static const char *declineAttention(const Node &N) {
  bool IsCausal = N.integer("is_causal", 0),
       IsCapped = N.real("softcap", 0) != 0;
  if (IsCapped && (IsCausal || N.input(3) || N.input(6)))
    return "releases differ on whether the softcap or the mask comes first";
  if (IsCausal && N.input(6))
    return "releases differ on where a causal mask starts in a padded cache";
  int64_t Mode = N.integer("qk_matmul_output_mode", 0);
  if (N.output(3) && Mode != 3 && (Mode || IsCapped))
    return "releases differ on which scores this mode gives";
  return nullptr;
}

static constexpr OpInfo Ops[] = {
    {"Attention",
     "is_causal kv_num_heads q_num_heads qk_matmul_output_mode scale softcap "
     "softmax_precision=1|10|16",
     attention, nullptr, declineAttention},
    {"Einsum", "equation", einsum},
    {"Gemm", "alpha beta transA transB", gemm},
    {"MatMul", "", matMul},
    {"RotaryEmbedding", "interleaved num_heads rotary_embedding_dim",
     rotaryEmbedding}};

Span<OpInfo> onnx::productOps() { return Ops; }
