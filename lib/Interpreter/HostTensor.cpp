//===- HostTensor.cpp - Tensors in host memory ----------------------------===//
#include "weft/Interpreter/HostTensor.h"
#include "Walk.h"
#include "weft/Trace/Scalar.h"
#include <unistd.h>

using namespace weft;
using namespace weft::trace;

HostTensor::HostTensor(DType Type, ArrayRef<int64_t> Extents)
    : Type(Type), Extents(Extents), Bytes(countOf(Extents) * sizeOf(Type)) {}

HostTensor::HostTensor(DType Type, ArrayRef<int64_t> Extents,
                       ArrayRef<double> Values)
    : HostTensor(Type, Extents) {
  assert(int64_t(Values.size()) == size() && "one value for each element");
  for (auto [I, Value] : llvm::enumerate(Values))
    setBits(I, fromReal(Value, Type));
}

uint64_t HostTensor::bits(int64_t I) const {
  return loadBits(Bytes.data(), I, sizeOf(Type));
}

void HostTensor::setBits(int64_t I, uint64_t Bits) {
  storeBits(Bytes.data(), I, sizeOf(Type), Bits);
}

double HostTensor::operator[](int64_t I) const { return toReal(bits(I), Type); }

std::vector<double> HostTensor::values() const {
  std::vector<double> Values(size());
  for (auto [I, Value] : llvm::enumerate(Values))
    Value = (*this)[I];
  return Values;
}

void HostTensor::store(void *Data, ArrayRef<int64_t> Strides) const {
  unsigned Width = sizeOf(Type);
  Walk At(Extents, Strides);
  for (int64_t I = 0, Count = size(); I < Count; ++I, At.next())
    storeBits(Data, At.Offset, Width, loadBits(Bytes.data(), I, Width));
}

void HostTensor::load(const void *Data, ArrayRef<int64_t> Strides) {
  unsigned Width = sizeOf(Type);
  Walk At(Extents, Strides);
  for (int64_t I = 0, Count = size(); I < Count; ++I, At.next())
    storeBits(Bytes.data(), I, Width, loadBits(Data, At.Offset, Width));
}

static Expr substitute(const Expr &E, const SymbolValues &Symbols) {
  return E.substitute([&](const Atom &A) -> std::optional<Expr> {
    auto Found = Symbols.find(A.Name);
    return Found == Symbols.end() ? std::nullopt
                                  : std::optional<Expr>(Found->second);
  });
}

Expected<SmallVector<int64_t, 4>>
weft::evaluateSizes(ArrayRef<Expr> Sizes, const SymbolValues &Symbols) {
  Integers Values;
  for (const Expr &E : Sizes) {
    Expr Value = substitute(E, Symbols);
    if (Value.overflowed())
      return limitExceeded("the size " + E.str() +
                           " overflows or divides by 0");
    if (StringRef Open;
        Value.mentions([&](const Atom &A) { return !(Open = A.Name).empty(); }))
      return invalidArgument("the size '" + Open + "' has no value");
    Values.push_back(Value.constant());
  }
  return Values;
}

Expected<SymbolValues> weft::solveSymbols(const Graph &G,
                                          ArrayRef<HostTensor> Inputs,
                                          SymbolValues Known) {
  if (Inputs.size() != G.Inputs.size())
    return invalidArgument("expected " + Twine(G.Inputs.size()) +
                           " inputs, not " + Twine(Inputs.size()));
  for (size_t Before = -1; std::exchange(Before, Known.size()) != Known.size();)
    for (auto [Declared, Given] : llvm::zip_equal(G.Inputs, Inputs))
      for (auto [Extent, Value] :
           llvm::zip(G[Declared.Value].Extents, Given.Extents))
        if (Expr Rest = substitute(Extent, Known) - Value;
            Rest.terms().size() == 1 &&
            Rest.terms()[0].Of->Kind == Atom::Symbol)
          Known[Rest.terms()[0].Of->Name] = std::max<int64_t>(
              -Rest.constant() / Rest.terms()[0].Coefficient, 0);

  for (auto [Declared, Given] : llvm::zip_equal(G.Inputs, Inputs)) {
    const Node &N = G[Declared.Value];
    Shape Wanted, Found(Given.Extents.begin(), Given.Extents.end());
    for (const Expr &E : N.Extents)
      Wanted.push_back(substitute(E, Known));
    if (N.Type != Given.Type || Wanted != Found)
      return invalidArgument("input '" + Declared.Name + "' must be " +
                             nameOf(N.Type) + shapeText(Wanted) + ", not " +
                             nameOf(Given.Type) + shapeText(Found));
  }
  for (const Condition &C : G.Requirements) {
    Expected<Integers> Value = evaluateSizes(C.Value, Known);
    if (!Value)
      return Value.takeError();
    if (!*Condition{C.Kind, Value->front()}.decide())
      return invalidArgument("the sizes break the requirement " + C.str());
  }
  return Known;
}

Error weft::checkHostMemory(double Bytes) {
  double Installed = double(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
  if (Bytes <= Installed)
    return Error::success();
  return makeError(ErrorCode::OutOfMemory,
                   "the tensors need more than the host's " +
                       Twine(uint64_t(Installed) >> 20) + " MiB of memory");
}
