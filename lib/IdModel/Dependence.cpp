//===- Dependence.cpp - What a value can change with ----------------------===//
#include "weft/IdModel/Dependence.h"

using namespace weft;

VaryingFactors::VaryingFactors(ArrayRef<Node> Nodes, const IdModel &Ids)
    : Nodes(Nodes), Ids(Ids) {
  for (auto [V, N] : llvm::enumerate(Nodes)) {
    if (N.Opcode == Op::Reduce) {
      Factors.push_back(ofComponent(V, N.Bits));
      continue;
    }
    FactorList Found;
    for (const IdModel::Link &L : Ids.links(V)) {
      FactorList Own = Ids.factors(V, L.Axes);
      Found.append(L.Kind == IdModel::Link::Exact
                       ? common(Own, Factors[N.Operands[L.Operand]])
                       : Own);
    }
    bool OnlyByOperands = isElementwise(N.Opcode) || isView(N.Opcode) ||
                          N.Opcode == Op::Gather || N.Opcode == Op::Constant;
    Factors.push_back(OnlyByOperands ? common(Ids.factors(V), Found)
                                     : Ids.factors(V));
  }
}

FactorList VaryingFactors::ofComponent(ValueId V, unsigned Component) const {
  const Node &N = Nodes[V];
  // The leading axes of a partial result tell its parts apart.
  FactorList Found = Ids.factors(V, axisRange(0, N.Offsets.size()));
  for (const IdModel::Link &L : Ids.links(V)) {
    // The maximum of a sum of exponentials ignores their weights.
    if (N.Combine == Combiner::MaxSumExp && L.Operand > Component)
      continue;
    FactorList Own = Ids.factors(V, L.Axes);
    Found.append(L.Kind == IdModel::Link::Exact
                     ? common(Own, Factors[N.Operands[L.Operand]])
                     : Own);
  }
  return without(common(Ids.factors(V), Found), Ids.factors(V, N.Axes));
}

ValueId weft::summedProduct(ArrayRef<Node> Nodes, ValueId V) {
  const Node &N = Nodes[V];
  return N.Opcode == Op::Reduce && N.Combine == Combiner::Sum &&
                 Nodes[N.Operands[0]].Opcode == Op::Mul
             ? N.Operands[0]
             : NoValue;
}

bool weft::widensFloat(ArrayRef<Node> Nodes, ValueId V) {
  const Node &N = Nodes[V];
  return N.Opcode == Op::Cast && N.Type == DType::F32 &&
         computeType(Nodes[N.Operands[0]].Type) == DType::F32;
}

static bool isExactIn(ArrayRef<Node> Nodes, ValueId V, DType Type,
                      int &Budget) {
  const Node &N = Nodes[V];
  // Both 16-bit floats hold every value of a type of one byte.
  if (N.Type == Type || sizeOf(N.Type) == 1)
    return true;
  if (N.Type != DType::F32 || --Budget < 0)
    return false;
  if (N.Opcode == Op::Constant) {
    double Value = decodeFloat(N.Bits, N.Type);
    return decodeFloat(encodeFloat(Value, Type), Type) == Value;
  }
  bool Moves = isView(N.Opcode) ||
               llvm::is_contained({Op::Cast, Op::Copy, Op::Select, Op::Pad,
                                   Op::Concatenate, Op::Gather},
                                  N.Opcode);
  ArrayRef<ValueId> Sources = N.Operands;
  return Moves &&
         llvm::all_of(N.Opcode == Op::Gather ? Sources.take_front() : Sources,
                      [&](ValueId From) {
                        return isExactIn(Nodes, From, Type, Budget);
                      });
}

bool weft::isExactIn(ArrayRef<Node> Nodes, ValueId V, DType Type) {
  int Budget = 64;
  return ::isExactIn(Nodes, V, Type, Budget);
}
