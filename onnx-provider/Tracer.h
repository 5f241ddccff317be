//===- Tracer.h - From ONNX nodes to a Weft graph -------------------------===//
// What a node means often depends on a size: a 0 or a -1 in a shape, an extent
// of 1 that broadcasts, a bound past the end. So nodes are traced twice. The
// first pass has the run's own sizes, and notes each one that a rule looks at.
// The second has symbols, takes the same branches, and leaves a `require` for
// each, so that Weft refuses the runs that would have gone another way.
#ifndef WEFT_ONNX_TRACER_H
#define WEFT_ONNX_TRACER_H

#include "Model.h"

namespace weft::onnx {
using Shape = std::vector<Size>;

/// The elements of a tensor of integers or bools, as the host knows them.
struct Known {
  Shape Items;
  size_t Rank = 1;
  /// Whether they may differ between runs. Both passes agree on it.
  bool Varies = false;
};

/// Thrown by a rule that needs elements which only the device has.
struct NeedsElements {
  const Variable *Of;
  const Node *Reader;
};

class Tracer {
public:
  /// The first pass fills \p Hints, and the second reads them.
  Tracer(Graph G, Integers &Hints, bool IsSecondPass)
      : G(std::move(G)), Hints(Hints), IsSecondPass(IsSecondPass) {}

  /// Declares an input of the graph. \p Elements are those that the host has
  /// read in this run, if any: sizes, or for floats what decode() gives.
  void addInput(const Variable &V, const Shape &Extents,
                const std::optional<Shape> &Elements);
  /// The input that was declared as number \p I.
  Tensor parameter(size_t I) const { return Parameters.at(I); }
  void trace(const Node &N);
  Tensor tensorOf(const Variable &V) const { return Items.at(&V).Of; }

  // The node that is being traced.

  const Node *operator->() const { return Current; }
  bool has(size_t I) const { return Current->input(I); }
  Tensor operator[](size_t I) const { return input(I).Of; }
  std::vector<Tensor> inputs() const;
  /// The elements of an input, if the host knows them.
  const std::optional<Known> &known(size_t I) const {
    return input(I).Elements;
  }
  /// The same, which it then must.
  Shape sizes(size_t I) const;
  Integers constants(size_t I);
  std::vector<double> reals(size_t I);
  /// The node that has computed an input in this trace, or null.
  const Node *producer(size_t I) const { return input(I).Producer; }
  /// The attribute `axes`, or in later opsets input 1.
  Integers axes() { return has(1) ? constants(1) : Current->integers("axes"); }

  // Sizes. A rule must not look at one in any other way.

  Shape shape(const Tensor &X);
  size_t rank(const Tensor &X) { return shape(X).size(); }
  bool less(const Size &A, const Size &B);
  bool equal(const Size &A, const Size &B);
  /// The value of \p S, which the trace is then tied to.
  int64_t fix(const Size &S);
  /// Its value in this run, for a choice that is right whatever the value is.
  int64_t hint(const Size &S);

private:
  struct Item {
    Tensor Of;
    std::optional<Known> Elements = {};
    const Node *Producer = nullptr;
  };
  const Item &input(size_t I) const;
  std::optional<Known> fold();
  void require(const char *Comparison, const Size &A, const Size &B);

  Graph G;
  Integers &Hints;
  bool IsSecondPass;
  size_t NextHint = 0;
  const Node *Current = nullptr;
  std::vector<Tensor> Parameters;
  std::map<const Variable *, Item> Items;
};

/// \p Axis counted from the start.
size_t axisIn(int64_t Axis, size_t Rank);
} // namespace weft::onnx

#endif // WEFT_ONNX_TRACER_H
