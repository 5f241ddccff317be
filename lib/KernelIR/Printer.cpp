//===- Printer.cpp - A kernel's steps as text -----------------------------===//
#include "weft/KernelIR/Kernel.h"
#include "llvm/ADT/DenseMap.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"

using namespace weft;
using namespace weft::ir;
using llvm::formatv;

namespace {
struct Printer {
  llvm::raw_ostream &OS;
  const Part &P;
  /// Values and loop variables are numbered in the order of the text.
  llvm::DenseMap<StepId, unsigned> FirstResult{};
  llvm::DenseMap<unsigned, unsigned> LoopNumber{};
  unsigned NextValue = 0;

  std::string variable(unsigned Id);
  Expr named(const Expr &E);
  std::string text(const Expr &E) { return named(E).str(); }
  std::string text(const Predicate &When);
  std::string text(const Access &A);
  std::string text(const SharedTile &Tile);
  std::string text(const Fetch &S);
  std::string text(ArrayRef<Value> Values);
  std::string when(StringRef Word, const Predicate &When) {
    return When.empty() ? "" : (" " + Word + " " + text(When)).str();
  }
  std::string guard(ArrayRef<Predicate> Lanes);
  std::string fields(const Step &S);
  void print(const Block &Steps, unsigned Depth);
};
} // namespace

static std::string typeText(Type T) {
  return nameOf(T.Element).str() +
         (T.Lanes > 1 ? "x" + std::to_string(T.Lanes) : "");
}

std::string Printer::variable(unsigned Id) {
  if (Id >= FirstBoundId)
    return "index" + std::to_string(Id - FirstBoundId);
  if (Id >= ThreadId)
    return Id == ThreadId ? "thread" : Id == RankId ? "rank" : "block";
  return "i" + std::to_string(
                   LoopNumber.try_emplace(Id, LoopNumber.size()).first->second);
}

/// \p E with symbols that spell its variables' names.
Expr Printer::named(const Expr &E) {
  return E.substitute([&](const Atom &A) -> std::optional<Expr> {
    if (A.Kind != Atom::Variable)
      return std::nullopt;
    return Expr::symbol(variable(A.Id), A.Lowest, A.Highest);
  });
}

std::string Printer::text(const Predicate &When) {
  SmallVector<std::string> Conditions;
  for (const Condition &C : When)
    Conditions.push_back(Condition{C.Kind, named(C.Value)}.str());
  return When.empty() ? "true" : llvm::join(Conditions, " and ");
}

std::string Printer::text(const Access &A) {
  return (A.Buffer == SharedBuffer ? "shared"
                                   : "p" + std::to_string(A.Buffer)) +
         "[" + text(A.Index) + "]";
}

std::string Printer::text(ArrayRef<Value> Values) {
  SmallVector<std::string> Names;
  for (Value V : Values)
    Names.push_back("%" + std::to_string(FirstResult.lookup(V.Of) + V.Result));
  return llvm::join(Names, ", ");
}

std::string Printer::text(const SharedTile &Tile) {
  return "byte " + text(Tile.Start) + (Tile.Transposed ? " transposed" : "");
}

std::string Printer::text(const Fetch &S) {
  std::string Text =
      formatv("{} bytes, mbarrier {}, after mbarrier {}, parity {}", S.Bytes,
              text(S.Full), text(S.Empty), text(S.Parity));
  for (const Fetch::Box &One : S.Boxes)
    Text +=
        formatv("; map {}[{}, {}, {}]{} to byte {}", One.Map,
                text(One.Corner[0]), text(One.Corner[1]), text(One.Corner[2]),
                when("where", One.Inside), text(One.To));
  return Text;
}

/// One predicate if all lanes share it, else the list.
std::string Printer::guard(ArrayRef<Predicate> Lanes) {
  if (llvm::all_equal(Lanes))
    return Lanes.empty() ? "" : when("if", Lanes[0]);
  SmallVector<std::string> Each;
  for (const Predicate &When : Lanes)
    Each.push_back(text(When));
  return " if [" + llvm::join(Each, ", ") + "]";
}

/// What follows a step's mnemonic, but for its predicate and its types.
std::string Printer::fields(const Step &S) {
  std::string In = text(ArrayRef(S.Operands));
  auto Flag = [](bool Holds, StringRef Word) { return Holds ? Word : ""; };
  if (auto *Own = S.as<Constant>()) {
    DType T = S.Results[0].Element;
    if (isFloat(T))
      return formatv("{0}", llvm::format("%g", decodeFloat(Own->Bits, T)));
    return isSigned(T)
               ? std::to_string(llvm::SignExtend64(Own->Bits, sizeOf(T) * 8))
               : std::to_string(Own->Bits);
  }
  if (auto *Own = S.as<Argument>())
    return formatv("p{}", Own->Parameter);
  if (auto *Own = S.as<IndexValue>())
    return text(Own->Of);
  if (auto *Own = S.as<Compute>())
    return formatv("{}{} {}{}", nameOf(Own->Opcode),
                   Own->Variant ? "." + std::to_string(Own->Variant) : "", In,
                   Flag(Own->Rematerialized, " rematerialized"));
  if (auto *Own = S.as<WrapIndex>())
    return formatv("{} into {}{}, sets p{}", In, text(Own->Extent),
                   Flag(Own->FromEnd, " from either end"), Own->Flag);
  if (auto *Own = S.as<BindIndex>())
    return formatv("{} = {} {} {}", variable(Own->Variable), In,
                   Own->InRange ? "below" : "+ 1 or 0, checked against",
                   text(Own->Extent));
  if (auto *Own = S.as<Random>())
    return formatv("{}, element {} of stream {}", In, text(Own->Element),
                   Own->Stream);
  if (auto *Own = S.as<Load>())
    return text(Own->From) + Flag(Own->Shifted, " shifted").str();
  if (auto *Own = S.as<Prefetch>())
    return text(Own->From);
  if (auto *Own = S.as<Extract>())
    return formatv("{}[{}]", In, Own->Lane);
  if (auto *Own = S.as<Combine>())
    return formatv("{} {}{}{}", nameOf(Own->By), Flag(Own->Running, "running "),
                   In,
                   Own->LaneMask ? " across lanes 0x" +
                                       llvm::utohexstr(Own->LaneMask, true)
                                 : "");
  if (auto *Own = S.as<ShuffleUp>())
    return formatv("{} by {}", In, Own->Distance);
  if (auto *Own = S.as<ShuffleXor>())
    return formatv("{} by {}", In, Own->Mask);
  if (auto *Own = S.as<Barrier>())
    return Flag(Own->OrdersBoxes, "ahead of boxes").str();
  if (auto *Own = S.as<Get>())
    return formatv("v{}", Own->Variable);
  if (auto *Own = S.as<Set>())
    return formatv("v{}, {}", Own->Variable, In);
  if (auto *Own = S.as<Store>())
    return formatv("{}{}, {}",
                   Own->Atomic == Combiner::Replace
                       ? ""
                       : "atomic " + nameOf(Own->Atomic).str() + " ",
                   text(Own->To), In);
  if (auto *Own = S.as<Copy>())
    return formatv("shared[{}]{}, {}", text(Own->To), when("where", Own->Fills),
                   text(Own->From));
  if (auto *Own = S.as<Send>())
    return formatv("{} of rank {}, {}, mbarrier {}", text(Own->To),
                   text(Own->Rank), In, text(Own->MBarrier));
  if (auto *Own = S.as<AwaitCopies>())
    return formatv("all but {}", Own->Pending);
  if (auto *Own = S.as<Receive>())
    return formatv("{} bytes, mbarrier {}, parity {}", Own->Bytes,
                   text(Own->MBarrier), text(Own->Parity));
  if (auto *Own = S.as<Loop>())
    return formatv("{} < {}{}", text(Own->Variable), text(Own->Count),
                   Own->Start == 0 ? "" : " from " + text(Own->Start));
  if (auto *Own = S.as<LoadTiles>())
    return text(SharedTile{Own->From, Own->Transposed});
  if (auto *Own = S.as<Wgmma>())
    return formatv("{} of depth {}, {} by {} {}", nameOf(Own->Element),
                   Own->Depth, Own->Left ? text(*Own->Left) : "registers",
                   text(Own->Right), In);
  if (auto *Own = S.as<AwaitSums>())
    return formatv("all but {} {}", Own->Pending, In);
  if (auto *Own = S.as<AwaitRound>())
    return formatv("mbarrier {}, parity {}", text(Own->MBarrier),
                   text(Own->Parity));
  if (auto *Own = S.as<Release>())
    return "mbarrier " + text(Own->MBarrier);
  if (auto *Own = S.as<Fetch>())
    return text(*Own);
  if (auto *Own = S.as<Versions>())
    return "interior " + text(Own->Interior);
  return In;
}

void Printer::print(const Block &Steps, unsigned Depth) {
  for (StepId Id : Steps) {
    const Step &S = P[Id];
    FirstResult[Id] = std::exchange(NextValue, NextValue + S.Results.size());
    SmallVector<Value> Results;
    SmallVector<Type, 1> Types = S.Results;
    for (unsigned Result = 0; Result < Types.size(); ++Result)
      Results.push_back({Id, Result});
    if (S.as<Store>() || S.as<Copy>())
      Types = {{S.as<Store>() ? S.as<Store>()->Element : S.as<Copy>()->Element,
                unsigned(S.predicates().size())}};
    std::string Fields = fields(S);
    OS.indent(2 * Depth) << text(ArrayRef(Results))
                         << (Results.empty() ? "" : " = ") << S.mnemonic()
                         << (Fields.empty() ? "" : " ") << Fields
                         << guard(S.predicates())
                         << (Types.empty() ? "" : " : ")
                         << llvm::join(llvm::map_range(Types, typeText), ", ");

    auto *Both = S.as<Versions>();
    for (auto [Which, Inner] : llvm::enumerate(S.blocks())) {
      OS << (Which ? " edge {\n" : " {\n");
      print(*Inner, Depth + 1);
      if (Both && !Types.empty())
        OS.indent(2 * Depth + 2)
            << "yield "
            << text(ArrayRef((Which ? Both->Edge : Both->Inside).Yields))
            << "\n";
      OS.indent(2 * Depth) << "}";
    }
    OS << "\n";
  }
}

void ir::print(llvm::raw_ostream &OS, const Kernel &K) {
  OS << formatv("  threads {}, cluster {}, shared bytes {}, min blocks {}, "
                "{}-bit indices\n",
                K.Threads, K.Cluster, K.SharedBytes, K.MinBlocks,
                K.WideIndices ? 64 : 32);
  for (auto [Index, P] : llvm::enumerate(K.Parameters)) {
    OS << "  p" << Index << ": ";
    if (P.Kind == LaunchArgument::Address)
      OS << "buffer, align " << P.Alignment << (P.Written ? ", written" : "")
         << (P.Streamed ? ", streamed" : "")
         << (P.Settled ? ", settled\n" : "\n");
    else if (P.Kind == LaunchArgument::Size)
      OS << "size " << P.Size.str() << "\n";
    else
      OS << (P.Kind == LaunchArgument::HostScalar  ? "scalar\n"
             : P.Kind == LaunchArgument::ErrorFlag ? "error flag\n"
                                                   : "error tag\n");
  }
  for (const Part &P : K.Parts) {
    OS << "  part of " << P.Clusters.str()
       << (K.Cluster > 1 ? " clusters {\n" : " blocks {\n");
    Printer{OS, P}.print(P.Body, 2);
    OS << "  }\n";
  }
}
