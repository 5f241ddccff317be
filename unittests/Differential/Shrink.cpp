//===- Shrink.cpp - Making a failing case small ---------------------------===//
// Works on the text. A change that makes the program invalid is just skipped.
#include "Case.h"
#include "llvm/ADT/SmallVectorExtras.h"
#include "llvm/ADT/StringExtras.h"
#include <set>

using namespace weft;
using namespace weft::fuzz;
using Definition = ProgramText::Definition;

template <typename Function>
static void forEachText(ProgramText &P, Function Change) {
  for (Definition &D : llvm::concat<Definition>(P.Parameters, P.Statements))
    Change(D.Text);
  llvm::for_each(P.Results, Change);
  if (P.Schedule)
    llvm::for_each(*P.Schedule, Change);
}

void fuzz::replaceWord(ProgramText &P, StringRef Old, StringRef New) {
  forEachText(P, [&](std::string &Text) {
    std::string Before = Text;
    SmallVector<StringRef> Words = wordsOf(Before);
    for (StringRef Word : llvm::reverse(Words))
      if (Word == Old)
        Text.replace(Word.data() - Before.data(), Old.size(), New);
  });
}

/// Removes what no result needs.
static void prune(ProgramText &P) {
  std::set<std::string> Needed;
  auto Need = [&](StringRef Text) {
    for (StringRef Word : wordsOf(Text))
      Needed.insert(Word.str());
  };
  llvm::for_each(P.Results, Need);
  for (std::vector<Definition> *List : {&P.Statements, &P.Parameters})
    for (size_t I = List->size(); I--;)
      if (Needed.count((*List)[I].Name))
        Need((*List)[I].Text);
      else
        List->erase(List->begin() + I);
  std::erase_if(P.Sizes,
                [&](const auto &Entry) { return !Needed.count(Entry.first); });
}

static bool isValid(const ProgramText &P) {
  Expected<Module> M = parseModule(P.str());
  Guards Sizes(P.Sizes);
  if (M)
    return llvm::all_of(M->Function.Requirements,
                        [&](const Condition &C) { return Sizes.holds(C); });
  consumeError(M.takeError());
  return false;
}

/// Cases that are one step simpler, the largest steps first.
static std::vector<Case> simplerCases(const Case &C) {
  const ProgramText &P = C.Program;
  std::vector<Case> Cases;
  auto Copy = [&]() -> ProgramText & { return Cases.emplace_back(C).Program; };
  auto Without = [](auto &List, size_t I) { List.erase(List.begin() + I); };

  Copy().Schedule.reset();
  for (size_t I = 0; I < P.Results.size(); ++I)
    Copy().Results = {P.Results[I]};
  for (const Definition &D : P.Statements)
    if (P.Results.size() > 1 || D.Name != P.Results[0])
      Copy().Results = {D.Name};
  for (size_t I = 0; I < P.Results.size(); ++I)
    Without(Copy().Results, I);
  for (size_t I = P.Schedule ? P.Schedule->size() : 0; I--;)
    Without(*Copy().Schedule, I);

  Graph G = cantFail(parseModule(P.str())).Function;
  for (size_t I = P.Statements.size(); I--;) {
    const Definition &D = P.Statements[I];
    const Node &N = G[G.Names.find(D.Name)->second];
    auto Sizes =
        llvm::map_range(N.Extents, [](const Expr &E) { return E.str(); });
    ProgramText &AsInput = Copy();
    AsInput.Parameters.push_back(
        {D.Name, nameOf(N.Type).str() + "[" + llvm::join(Sizes, ", ") + "]"});
    Without(AsInput.Statements, I);
    for (StringRef Word : wordsOf(D.Text))
      if (G.Names.count(Word))
        replaceWord(Copy(), D.Name, Word);
  }

  for (auto [I, D] : llvm::enumerate(P.Parameters)) {
    size_t Open = D.Text.find('[');
    Copy().Parameters[I].Text = D.Text.substr(0, D.Text.find(']') + 1);
    Copy().Parameters[I].Text = D.Text.substr(0, D.Text.find(" align"));
    Copy().Parameters[I].Text = "f32" + D.Text.substr(Open);
  }
  Cases.emplace_back(C).Resize = 0;
  Cases.emplace_back(C).General = false;
  Cases.emplace_back(C).Options.Strict = false;
  Cases.emplace_back(C).Options.AliasViews = false;
  Cases.emplace_back(C).Options.BatchInvariant = false;
  Cases.emplace_back(C).Options.Candidate = 0;
  Cases.emplace_back(C).Architecture = Case().Architecture;
  Cases.emplace_back(C).Multiprocessors = 0;

  auto Smaller = [](int64_t Size) {
    return llvm::filter_to_vector(
        std::set<int64_t>{2, 4, Size / 8, Size / 2},
        [&](int64_t New) { return New > 1 && New < Size; });
  };
  for (const auto &[Name, Size] : P.Sizes) {
    replaceWord(Copy(), Name, std::to_string(Size));
    for (int64_t New : Smaller(Size))
      Copy().Sizes[Name] = New;
  }
  std::set<int64_t, std::greater<>> Numbers;
  for (const Definition &D : P.Parameters)
    for (StringRef Word : wordsOf(D.Text))
      if (int64_t Number = 0; !Word.getAsInteger(10, Number))
        Numbers.insert(Number);
  for (int64_t Number : Numbers)
    for (int64_t New : Smaller(Number))
      replaceWord(Copy(), std::to_string(Number), std::to_string(New));
  return Cases;
}

Case fuzz::shrink(Case C, llvm::function_ref<bool(const Case &)> StillFails) {
  std::set<std::string> Tried = {C.str()};
  // A pass goes on from where the last one succeeded, since what failed before
  // that mostly fails again.
  std::vector<Case> Cases = simplerCases(C);
  for (size_t Next = 0, Left = Cases.size(); Left--; ++Next) {
    Case &Smaller = Cases[Next %= Cases.size()];
    prune(Smaller.Program);
    if (!Tried.insert(Smaller.str()).second || !isValid(Smaller.Program) ||
        !StillFails(Smaller))
      continue;
    C = Smaller;
    Cases = simplerCases(C);
    Left = Cases.size();
    --Next;
  }
  return C;
}
