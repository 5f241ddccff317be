//===- Report.cpp - What the compiler decided, for people -----------------===//
#include "Stages.h"
#include "weft/Schedule/Inlining.h"
#include "llvm/Support/GraphWriter.h"
#include "llvm/Support/JSON.h"

using namespace weft;

void Compilation::Stages::printIdModel(llvm::raw_ostream &OS) const {
  const Schedule &S = Scheduled.Result;
  OS << "// Each root axis is a list of factors f{extent}. Equal factors are "
        "Exact.\n";
  for (auto [I, K] : llvm::enumerate(S.Kernels))
    for (const Part &P : K.Parts) {
      OS << "kernel " << I << "\n";
      std::vector<std::string> Names;
      for (const ScheduledTensor &Tensor : P.Tensors)
        Names.push_back("  " + Tensor.Name);
      IdModel(P.Values.Nodes).print(OS, Names);
    }
}

void Compilation::Stages::printSegments(llvm::raw_ostream &OS) const {
  const Schedule &S = Scheduled.Result;
  for (auto [I, K] : llvm::enumerate(S.Kernels)) {
    OS << "kernel " << I
       << (K.Matmul == NoValue ? ""
                               : ": library matmul for " + S.name(K.Matmul))
       << "\n";
    for (const Part &P : K.Parts)
      for (StringRef Verb : {"reads", "computes", "writes"}) {
        OS << "  " << Verb;
        for (auto [V, Tensor] : llvm::enumerate(P.Tensors))
          if (Verb == (P.Values[V].Opcode == Op::Input ? "reads"
                       : P.Values.IsResult[V]          ? "writes"
                                                       : "computes"))
            OS << " " << Tensor.Name;
        OS << "\n";
      }
  }
  for (const Cut &C : Scheduled.Cuts)
    OS << "cut at " << S.name(C.At) << ": " << C.Reason << "\n";
}

void Compilation::Stages::printLoops(llvm::raw_ostream &OS) const {
  for (auto [I, K] : llvm::enumerate(Scheduled.Result.Kernels))
    for (auto [J, Given] : llvm::enumerate(K.Parts)) {
      OS << "kernel " << I
         << (K.Parts.size() > 1 ? ", part " + std::to_string(J) : "") << "\n";
      Part P = Given;
      cantFail(LoopGraph::build(P), "the part has been lowered").print(OS, P);
    }
}

void Compilation::Stages::printPlan(llvm::raw_ostream &OS) const {
  const LaunchPlan &Calls = Planned.Calls;
  for (auto [Info, Code] : llvm::zip_equal(Calls.Kernels, Planned.Kernels)) {
    OS << "kernel " << Info.Name << " {\n";
    ir::print(OS, Code);
    OS << "}\n";
  }
  auto PrintArgument = [&](const LaunchArgument &A) {
    if (A.Kind == LaunchArgument::Size) {
      OS << A.Value.str();
    } else if (A.Kind == LaunchArgument::HostScalar) {
      OS << Simplified.Inputs[A.Index].Name;
    } else if (A.Kind != LaunchArgument::Address) {
      OS << (A.Kind == LaunchArgument::ErrorFlag ? "error flag" : "error tag");
    } else {
      const Buffer &B = Calls.Buffers[A.Index];
      OS << (B.Place == Buffer::Input    ? Simplified.Inputs[B.Index].Name
             : B.Place == Buffer::Output ? "output " + std::to_string(B.Index)
                                         : "workspace")
         << (B.Offset == 0 ? "" : " + " + B.Offset.str());
    }
  };
  for (const Launch &L : Calls.Launches) {
    OS << "launch "
       << (L.Kernel ? Calls.Kernels[*L.Kernel].Name : "library matmul") << "(";
    llvm::interleaveComma(L.Arguments, OS, PrintArgument);
    OS << (L.Kernel ? ") on " + L.Grid.str() + " blocks\n" : ")\n");
  }
}

void Compilation::Stages::printDot(llvm::raw_ostream &OS) const {
  const Schedule &S = Scheduled.Result;
  auto Quoted = [](const std::string &Text) {
    return "\"" + llvm::DOT::EscapeString(Text) + "\"";
  };
  llvm::DenseMap<ValueId, std::string> Writer;
  std::string Edges;
  OS << "digraph " << Quoted(Simplified.Name) << " {\n  node [shape=box];\n";
  for (const Input &I : Simplified.Inputs)
    OS << "  " << (Writer[I.Value] = "v" + std::to_string(I.Value))
       << " [shape=ellipse, label=" << Quoted(I.Name) << "];\n";
  for (auto [I, K] : llvm::enumerate(S.Kernels)) {
    OS << "  subgraph cluster_" << I << " {\n    label=\"kernel " << I
       << "\";\n";
    if (ValueId V = K.Matmul; V != NoValue) {
      OS << "    " << (Writer[V] = "v" + std::to_string(V))
         << " [label=" << Quoted(S.name(V) + " = matmul") << "];\n";
      for (ValueId Operand : S.nodes()[V].Operands)
        Edges += "  " +
                 Writer[Writer.contains(Operand)
                            ? Operand
                            : asMatrix(S.graph(), Operand)->Base] +
                 " -> " + Writer[V] + ";\n";
    }
    for (auto [J, P] : llvm::enumerate(K.Parts)) {
      IdModel Ids(P.Values.Nodes);
      auto Id = [&](ValueId V) {
        return ("k" + Twine(I) + "p" + Twine(J) + "t" + Twine(V)).str();
      };
      for (auto [V, N] : llvm::enumerate(P.Values.Nodes)) {
        OS << "    " << Id(V) << " [label="
           << Quoted(P.Tensors[V].Name + " = " + nameOf(N.Opcode).str() + "\n" +
                     Ids.describe(V))
           << (P.Values.IsResult[V] ? ", style=bold" : "") << "];\n";
        for (ValueId Operand : N.Operands)
          Edges += "  " + Id(Operand) + " -> " + Id(V) + ";\n";
        if (N.Opcode == Op::Input)
          Edges += "  " + Writer[P.Values.Origin[V]] + " -> " + Id(V) +
                   " [style=dashed];\n";
        else if (P.Values.IsResult[V])
          Writer[P.Values.Origin[V]] = Id(V);
      }
    }
    OS << "  }\n";
  }
  OS << Edges << "}\n";
}

void Compilation::Stages::printReport(llvm::raw_ostream &OS) const {
  const Schedule &S = Scheduled.Result;
  const LaunchPlan &Calls = Planned.Calls;
  auto Numbers = [&](ArrayRef<Expr> List) {
    return llvm::json::Array(llvm::map_range(
        List, [&](const Expr &E) { return S.sizes().hint(E); }));
  };
  llvm::json::OStream J(OS, 2);
  auto PrintKernel = [&](const Launch &L, const Kernel &K,
                         const LaunchNotes &Notes) {
    KernelInfo Info =
        L.Kernel ? Calls.Kernels[*L.Kernel] : KernelInfo{"library matmul", 0};
    int64_t Barriers = 0;
    std::vector<ir::Remark> Remarks = Notes.Remarks;
    if (L.Kernel) {
      const ir::Kernel &Code = Planned.Kernels[*L.Kernel];
      llvm::append_range(Remarks, Code.Remarks);
      for (const ir::Part &P : Code.Parts)
        P.walk(P.Body, [&](ir::StepId Id) {
          Barriers += P[Id].as<ir::Barrier>() != nullptr;
        });
    }
    J.attribute("name", Info.Name);
    J.attribute("grid", L.Kernel ? S.sizes().hint(L.Grid) : 0);
    J.attribute("cluster", Info.Cluster);
    J.attribute("block", Info.Block);
    J.attribute("shared_bytes", Info.SharedBytes);
    J.attribute("barriers", Barriers);
    J.attribute("choice", K.Choice);
    J.attributeArray("passes", [&] {
      for (const ir::Remark &R : Remarks)
        J.value(llvm::json::Object{{"pass", nameOf(R.By)}, {"change", R.Text}});
    });
    llvm::json::Object ByName;
    for (const Placement &P : Notes.Placements)
      ByName.try_emplace(
          P.Name, llvm::json::Object{{"memory", nameOf(P.Place)},
                                     {"elements", S.sizes().hint(P.Elements)},
                                     {"recomputed", P.Recomputed}});
    J.attribute("tensors", std::move(ByName));
  };
  J.object([&] {
    J.attributeArray("kernels", [&] {
      for (auto [L, K, Notes] :
           llvm::zip_equal(Calls.Launches, S.Kernels, Planned.Notes))
        J.object([&] { PrintKernel(L, K, Notes); });
    });
    J.attributeArray("outputs", [&] {
      for (unsigned Id : Calls.Outputs)
        J.value(llvm::json::Object{
            {"shape", Numbers(Calls.Buffers[Id].Extents)},
            {"strides", Numbers(Calls.Buffers[Id].Strides)}});
    });
    J.attributeArray("cuts", [&] {
      for (const Cut &C : Scheduled.Cuts)
        J.value(llvm::json::Object{{"at", S.name(C.At)}, {"reason", C.Reason}});
    });
    J.attribute("guards", llvm::json::Array(llvm::map_range(
                              Calls.Guards, std::mem_fn(&Condition::str))));
    J.attribute("workspace_bytes", S.sizes().hint(Calls.WorkspaceBytes));
    J.attribute("candidates", Scheduled.Candidates);
  });
  OS << "\n";
}
