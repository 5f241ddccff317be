//===- AddCopies.cpp - The cache commands ---------------------------------===//
#include "CommandRunner.h"

using namespace weft;

std::string CommandRunner::resultName(StringRef Suffix) {
  check(!S.Values.contains(C.Result),
        "there is a tensor named '" + C.Result + "' already");
  return C.Result.empty() ? S.freshName(part().Tensors[T].Name + Suffix.str())
                          : C.Result;
}

ValueId CommandRunner::insert(ValueId At, Node N, std::string Name) {
  Fragment &F = values();
  check(F.size() < Schedule::MaxTensors,
        "the kernel would have too many tensors");
  for (Node &Reader : F.Nodes)
    for (ValueId &Operand : Reader.Operands)
      Operand += Operand >= At;
  T += T >= At;
  part().Ids.reset();
  F.Nodes.insert(F.Nodes.begin() + At, std::move(N));
  F.Origin.insert(F.Origin.begin() + At, NoValue);
  F.IsResult.insert(F.IsResult.begin() + At, false);
  S.Values.try_emplace(Name, NoValue);
  ScheduledTensor &New = *part().Tensors.emplace(part().Tensors.begin() + At);
  New.Name = std::move(Name);
  New.Where = C.Where;
  New.Mentioned = true;
  return At;
}

void CommandRunner::cacheAfter() {
  Node N = values()[T];
  if (!check(N.Opcode != Op::Scatter,
             quoted() +
                 " is a scatter, which no tensor of its kernel can read"))
    return;
  ValueId Cache =
      insert(T + 1, {Op::Copy, N.Type, N.Extents, {T}}, resultName("_cache"));
  if (N.Opcode != Op::Reduce) {
    part().Tensors[Cache].Domain = tensor().Domain;
    part().Tensors[Cache].History = tensor().History;
  }
  if (C.Name == "cache_after")
    for (Node &Reader : llvm::drop_begin(values().Nodes, Cache + 1))
      llvm::replace(Reader.Operands, T, Cache);
}

void CommandRunner::cacheFork() {
  if (!check(values().IsResult[T], quoted() + " is not stored by this kernel"))
    return;
  cacheAfter();
  if (!Failure.empty())
    return;
  values().IsResult[T] = false;
  values().IsResult[T + 1] = true;
  values().Origin[T + 1] = values().Origin[T];
}

void CommandRunner::cacheBefore() {
  Node N = values()[T];
  if (!check(N.Opcode != Op::Input && N.Opcode != Op::Scatter &&
                 (N.Opcode != Op::Reduce || N.Offsets.empty()),
             quoted() + " is not computed here, or has no value of its own"))
    return;
  ValueId Cache = insert(T, N, resultName("_cache"));
  values().Nodes[T] = {Op::Copy, N.Type, N.Extents, {Cache}};
  part().Tensors[Cache].Domain = tensor().Domain;
  part().Tensors[Cache].History = tensor().History;
  if (N.Opcode == Op::Reduce) {
    tensor().Domain.reset();
    tensor().History.emplace();
  }
}
