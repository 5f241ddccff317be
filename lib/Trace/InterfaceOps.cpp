//===- InterfaceOps.cpp - Ops about sizes and outputs ---------------------===//
#include "OpTable.h"

using namespace weft;
using namespace weft::trace;

static Argument sizeList(ArrayRef<Expr> Sizes) {
  return listOf(llvm::to_vector_of<Operand>(Sizes));
}

static Operand shapeOf(Composer &, Tensor X) { return sizeList(X.Extents); }
static Operand typeOf(Composer &, Tensor X) {
  return wordArgument(nameOf(X.Type));
}

static Operand require(Composer &C, Condition Test) {
  auto Broken = [&] { return Test.str() + " does not hold"; };
  C.require(Test, Broken);
  if (!C.failed() && !Test.Value.isConstant())
    C.record(Test, Broken);
  return {};
}

Shape trace::stridesInOrder(Composer &C, ArrayRef<Expr> Extents,
                            ArrayRef<int64_t> Order) {
  AxisList Axes = C.axes(Order, Extents.size());
  if (Order.size() != Extents.size())
    C.fail("the order must list each of the " + Twine(Extents.size()) +
           " axes");
  return denseStrides(Extents, C.failed() ? AxisList() : Axes);
}

/// Leaves a note on \p Value for Builder::addOutput().
static void annotate(Argument &Value, StringRef Keyword, Argument Note) {
  llvm::erase_if(Value.Items,
                 [&](const Argument &Old) { return Old.Keyword == Keyword; });
  Note.Keyword = Keyword;
  Value.Items.push_back(std::move(Note));
}

static Operand layout(Composer &C, Argument Value,
                      std::optional<AxisList> Order,
                      std::optional<Shape> Strides,
                      std::optional<int64_t> Alignment) {
  Tensor X;
  read(C, Value, "a", X);
  if (Order && Strides)
    C.fail("give an order or strides, not both");
  if (Order)
    Strides = stridesInOrder(C, X.Extents, *Order);
  Operand Result = X;
  Result.Items = std::move(Value.Items);
  if (Strides)
    annotate(Result, "strides", sizeList(*Strides));
  if (Alignment)
    annotate(Result, "align", integerArgument(*Alignment));
  return Result;
}

static Operand update(Composer &C, Tensor Target, Operand Value) {
  if (C[Target.Id].Opcode != Op::Input)
    C.fail("only an input can be updated");
  Operand Result = C.convert(Value, Target.Type, Target.Extents);
  annotate(Result, "updates", integerArgument(C[Target.Id].Bits));
  return Result;
}

static constexpr OpInfo Ops[] = {
    {"shape", "a", "The list of extents", rule<shapeOf>},
    {"dtype", "a", "The type", rule<typeOf>},
    {"require", "condition",
     "Nothing; calls whose sizes break the comparison are refused",
     rule<require>},
    {"layout", "a, order=none, strides=none, align=none",
     "`a`, which has this layout if it is returned", rule<layout>},
    {"update", "input, value",
     "`value` in the type and shape of the input, which it overwrites if it is "
     "returned",
     rule<update>}};

ArrayRef<OpInfo> trace::interfaceOps() { return Ops; }
