//===- Check.cpp - Kernels against the interpreter ------------------------===//
#include "Case.h"
#include "Support/RunProgram.h"
#include "weft/IdModel/Dependence.h"
#include "weft/Interpreter/Interpreter.h"
#include <cmath>

using namespace weft;
using namespace weft::fuzz;

/// The symbol that most likely counts a program's independent rows, if any.
static std::string batchOf(const ProgramText &P) {
  return P.Sizes.count("B") ? "B" : P.Sizes.count("M") ? "M" : "";
}

Case Case::random(uint64_t Seed, bool Scheduled, bool Products) {
  auto Draw = [&](uint64_t Which, unsigned Count) {
    return mixHash(~Seed, Which) % Count;
  };
  Case C{(Products ? randomProducts : randomProgram)(Seed, Scheduled)};
  C.Options.Strict = !Draw(0, 8);
  C.Options.AliasViews = !Draw(1, 4);
  C.Options.Candidate = Draw(2, 3) ? 0 : Draw(3, 12);
  // Small sizes favour small tilings without matrix instructions.
  if (Products)
    C.Options.Candidate = Draw(2, 5) ? Draw(3, 32) : 0;
  C.Options.LibraryMatmul = Products ? !Draw(9, 3) : Draw(9, 2);
  C.Options.BatchInvariant = !Draw(10, batchOf(C.Program).empty() ? 16 : 2);
  C.Architecture = Draw(4, 3) ? "sm_90" : Draw(11, 2) ? "sm_80" : "sm_120";
  C.Multiprocessors = Draw(6, 3) ? 0 : 1 + Draw(7, 4);
  C.Resize = C.Program.Sizes.empty() ? 0 : 1 + Draw(5, 1000);
  C.General = !Scheduled && !Draw(8, (C.Resize ? 2 : 8) << Products);
  return C;
}

static SymbolValues otherSizes(const Case &C, unsigned Call = 0) {
  SymbolValues Sizes = C.Program.Sizes;
  uint64_t State = C.Resize + 1000 * Call;
  for (auto &[Name, Size] : Sizes) {
    int64_t Choices[] = {
        Size + 1, Size - (Size > 0), Size * 2, Size / 2, Size + 8, Size, 1, 0};
    Size = Choices[(State = mixHash(State, 0)) % std::size(Choices)];
  }
  return Sizes;
}

std::string Case::str() const {
  auto Dimensions = [](const SymbolValues &Sizes) {
    std::string Text;
    for (const auto &[Name, Size] : Sizes)
      Text += " --dim " + Name + "=" + std::to_string(Size);
    return Text;
  };
  std::string Text = "// --arch " + Architecture + Dimensions(Program.Sizes);
  if (Resize)
    Text += ", then" + Dimensions(otherSizes(*this));
  if (Multiprocessors)
    Text += ", " + std::to_string(Multiprocessors) + " multiprocessors";
  if (General)
    Text += ", max_specializations 0";
  if (Options.Strict)
    Text += ", strict";
  if (!Options.LibraryMatmul)
    Text += ", no library";
  if (Options.BatchInvariant)
    Text += ", batch_invariant";
  if (Options.AliasViews)
    Text += ", views may alias";
  if (Options.Candidate)
    Text += ", candidate " + std::to_string(Options.Candidate);
  return Text + "\n" + Program.str();
}

static Error wrong(const llvm::Twine &What) {
  return makeError(ErrorCode::Mismatch, What);
}

static Error checkLayouts(const Graph &G, const LaunchPlan &Plan,
                          const SymbolValues &Symbols) {
  Guards Sizes(Symbols);
  for (auto [O, Position] : llvm::zip_equal(G.Outputs, Plan.Outputs)) {
    const Buffer &B = Plan.Buffers[Position];
    if (!O.Strides || !Sizes.hint(product(B.Extents)))
      continue;
    for (auto [Extent, Found, Wanted] :
         llvm::zip_equal(B.Extents, B.Strides, *O.Strides))
      if (Sizes.hint(Extent) > 1 && Sizes.hint(Found) != Sizes.hint(Wanted))
        return wrong("an output lacks its required strides");
  }
  return Error::success();
}

/// The printed schedule must give the same PTX.
static Error checkCompilation(const Module &M, const Case &C, const Target &T,
                              Coverage &Covered) {
  const CompileOptions &Options = C.Options;
  Expected<Compilation> First =
      Compilation::create(M, C.Program.Sizes, T, Options);
  if (!First)
    return First.takeError();
  std::string PTX, Printed, Again;
  std::string Stages;
  for (StringRef Stage :
       {"idmodel", "segments", "loops", "plan", "dot", "report", "schedule"}) {
    if (Error Err = First->emit(Stage).moveInto(Printed))
      return Err;
    Stages += Printed;
  }
  for (auto [Feature, Count] :
       llvm::zip_equal(Coverage::Features, Covered.Plans))
    Count += StringRef(Stages).contains(Feature);
  if (Error Err = First->emit("ptx").moveInto(PTX))
    return Err;
  auto ReadBack = [&]() -> Expected<std::string> {
    Expected<Module> Read = parseModule(Printed);
    if (!Read)
      return Read.takeError();
    Expected<Compilation> Second =
        Compilation::create(*Read, C.Program.Sizes, T, Options);
    return Second ? Second->emit("ptx") : Second.takeError();
  };
  if (Error Err = ReadBack().moveInto(Again))
    return wrong("the printed schedule is refused: " +
                 toString(std::move(Err)));
  if (Again != PTX)
    return wrong("the printed schedule gives other PTX");
  return checkLayouts(M.Function, First->launchPlan(), C.Program.Sizes);
}

static Error checkValues(Function &F, Device &On, const SymbolValues &Sizes,
                         Coverage &Covered) {
  const Graph &G = F.source().Function;
  std::vector<HostTensor> Inputs, Outputs;
  if (Error Err = randomInputs(G, Sizes, 1).moveInto(Inputs))
    return Err;
  bool Reported = false;
  if (Error Err = runFunction(F, On, Inputs, Sizes, nullptr, &Reported)
                      .moveInto(Outputs))
    return Err;
  // An index into an empty axis is reported before there is any output.
  if (Reported && Outputs.empty() &&
      cantFail(interpret(G, Inputs, {Sizes})).IndexOutOfRange)
    return Error::success();
  Expected<Comparison> Result =
      compareWithInterpreter(G, Inputs, Outputs, {Sizes});
  if (!Result)
    return Result.takeError();
  if (!Result->matches())
    return wrong(WrongValue + "\n" + Result->Mismatch);
  // The reverse is fine: no output may depend on that index.
  if (Reported && !Result->IndexOutOfRange)
    return wrong("an index in range is reported");
  Covered.Elements += Result->Elements;
  Covered.Undecided += Result->Undecided;
  return testing::Test::HasFailure() ? wrong("the device failed")
                                     : Error::success();
}

/// The first \p Extents of \p Whole.
static HostTensor cornerOf(const HostTensor &Whole, ArrayRef<int64_t> Extents) {
  HostTensor Corner(Whole.Type, Extents);
  Shape All(Whole.Extents.begin(), Whole.Extents.end());
  Corner.load(Whole.Bytes.data(),
              cantFail(evaluateSizes(denseStrides(All), {})));
  return Corner;
}

/// Calls \p F with fewer rows, and also a function that is compiled for just
/// that many. Outputs must keep their bits, if the interpreter's do.
static Error checkBatches(Function &F, Device &On, const Case &C,
                          const std::shared_ptr<Context> &Owner,
                          Coverage &Covered) {
  const Graph &G = F.source().Function;
  std::string Batch = batchOf(C.Program);
  const SymbolValues &Sizes = C.Program.Sizes;
  SymbolValues Fewer = Sizes;
  Fewer[Batch] = C.Resize % 2 ? 1 : (Fewer[Batch] + 1) / 2;
  Guards Smaller(Fewer);
  // A shorter scan gives a prefix of a longer one, but its axis is no batch.
  auto ScansIt = [&](const Node &N) {
    return N.Opcode == Op::Scan &&
           N.Extents[N.Axes[0]].mentions(Expr::symbol(Batch));
  };
  if (Fewer[Batch] >= Sizes.at(Batch) || llvm::any_of(G.nodes(), ScansIt) ||
      !llvm::all_of(G.Requirements,
                    [&](const Condition &R) { return Smaller.holds(R); }))
    return Error::success();

  std::vector<HostTensor> All = cantFail(randomInputs(G, Sizes, 1)), Some;
  for (auto [I, Whole] : llvm::zip_equal(G.Inputs, All)) {
    auto Extents = cantFail(evaluateSizes(G[I.Value].Extents, Fewer));
    if (!llvm::equal(Extents, Whole.Extents, std::less_equal()))
      return Error::success();
    Some.push_back(cornerOf(Whole, Extents));
  }
  Evaluation Exact = cantFail(interpret(G, All, {Sizes})),
             ExactOfSome = cantFail(interpret(G, Some, {Fewer}));
  ProgramText Fixed = C.Program;
  replaceWord(Fixed, Batch, std::to_string(Fewer[Batch]));
  Expected<Module> M = parseModule(Fixed.str());
  if (!M)
    return M.takeError();
  Function Static(Owner, *M, C.Options);

  // The option gives no order to scattered sums and products.
  std::vector<bool> Unordered = findDependents(G.nodes(), [&](ValueId V) {
    return G[V].Opcode == Op::Scatter && isFloat(G[V].Type) &&
           G[V].Combine <= Combiner::Prod;
  });
  bool Ignored = false;
  std::vector<HostTensor> Outputs, Found;
  if (Error Err =
          runFunction(F, On, All, Sizes, nullptr, &Ignored).moveInto(Outputs))
    return Err;
  for (Function *Callee : {&F, &Static}) {
    if (Error Err = runFunction(*Callee, On, Some, Fewer, nullptr, &Ignored)
                        .moveInto(Found))
      return Err;
    for (auto [I, Part] : llvm::enumerate(Found)) {
      if (Outputs.empty() || Unordered[G.Outputs[I].Value] ||
          !llvm::is_contained(G[G.Outputs[I].Value].Extents,
                              Expr::symbol(Batch)) ||
          !llvm::equal(Part.Extents, Outputs[I].Extents, std::less_equal()) ||
          cornerOf(Exact.Outputs[I], Part.Extents).Bytes !=
              ExactOfSome.Outputs[I].Bytes)
        continue;
      ++Covered.Batches;
      auto Differ = [](double A, double B) {
        return A != B && !(std::isnan(A) && std::isnan(B));
      };
      if (!llvm::equal(cornerOf(Outputs[I], Part.Extents).values(),
                       Part.values(), std::not_fn(Differ)))
        return wrong(WrongValue + "\noutput " + Twine(I) + " changes where " +
                     Batch + (Callee == &F ? " is " : " is the constant ") +
                     Twine(Fewer[Batch]));
    }
  }
  return Error::success();
}

static Error checkCase(const Case &C, bool OnGPU, Coverage &Covered) {
  Expected<Module> M = parseModule(C.Program.str());
  if (!M)
    return M.takeError();
  static auto *Unspecialized = new std::shared_ptr(
      std::make_shared<Context>(ContextOptions{.MaxSpecializations = 0}));
  std::shared_ptr<Context> Owner = C.General ? *Unspecialized : testContext();
  Expected<Device &> On =
      OnGPU ? Owner->gpu()
            : Owner->simulator(C.Architecture, C.Multiprocessors);
  if (!On)
    return On.takeError();
  if (Error Err = checkCompilation(*M, C, On->target(), Covered))
    return Err;
  Function F(Owner, *M, C.Options);
  if (Error Err = checkValues(F, *On, C.Program.Sizes, Covered))
    return Err;
  if (C.Options.BatchInvariant && !C.Program.Schedule &&
      !batchOf(C.Program).empty())
    if (Error Err = checkBatches(F, *On, C, Owner, Covered))
      return Err;
  // Further calls of general code compile nothing, so they are cheap.
  for (unsigned Call = 0; C.Resize && Call < (C.General ? 6 : 1); ++Call) {
    Guards Other(otherSizes(C, Call));
    if (llvm::all_of(M->Function.Requirements,
                     [&](const Condition &R) { return Other.holds(R); }))
      if (Error Err = checkValues(F, *On, otherSizes(C, Call), Covered))
        return Err;
  }
  return C.General && F.numSpecializations() > 1
             ? wrong("the general code did not serve a call")
             : Error::success();
}

std::string fuzz::check(Case C, bool OnGPU, Coverage &Covered) {
  std::string Failure;
  for (bool Again = true; std::exchange(Again, false);)
    handleAllErrors(checkCase(C, OnGPU, Covered), [&](const Diagnostic &D) {
      auto &Commands = C.Program.Schedule;
      Again = Commands && (D.Code == ErrorCode::InvalidSchedule ||
                           D.Code == ErrorCode::LimitExceeded);
      if (!Again) {
        Failure = D.Message;
      } else if (Commands->empty()) {
        // Even the plain default can be refused.
        Commands.reset();
      } else {
        size_t FromEnd = StringRef(C.Program.str()).count('\n') - D.Where.Line;
        Commands->erase(Commands->end() -
                        (FromEnd - 1 < Commands->size() ? FromEnd : 1));
        ++Covered.Refused;
      }
    });
  Covered.Commands += C.Program.Schedule ? C.Program.Schedule->size() : 0;
  return Failure;
}
