//===- Dataset.cpp - Matches recorded times with tilings ------------------===//
#include "Fit.h"
#include "weft/AutoSchedule/AutoSchedule.h"
#include "weft/Fusion/Simplify.h"
#include "weft/Trace/Module.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/JSON.h"

using namespace weft;
using namespace weft::fit;
namespace json = llvm::json;

static Error invalid(const llvm::Twine &Message) {
  return makeError(ErrorCode::InvalidArgument, Message);
}

std::string fit::nameOf(const AnyTiling &C) {
  std::string Choice = std::visit([](auto &Own) { return Own.str(); }, C);
  return StringRef(Choice).split(" (").first.str();
}

std::vector<AnyTiling> fit::tilingsOf(const TilingProblem &P,
                                      const Coefficients &K, bool All) {
  std::vector<AnyTiling> Found;
  if (P.Loops.Products)
    llvm::append_range(Found, enumerateProductTilings(P, K, All));
  else
    llvm::append_range(Found, enumerateTilings(P, K, All));
  return Found;
}

double Sweep::best() const {
  return std::ranges::min(Samples, {}, &Sample::Micros).Micros;
}

/// Schedules \p Program, and copies its last tiling problem into \p S. Returns
/// how many it has.
static Expected<unsigned> findProblem(StringRef Program, Sweep &S) {
  Expected<Module> M = parseModule(Program);
  if (!M)
    return M.takeError();
  unsigned Count = 0;
  auto Copy = [&](const TilingProblem &P, ArrayRef<Tiling> Ranked) {
    ++Count;
    S.Problem.emplace(S.F = P.F, S.Loops.emplace(P.Loops), S.T,
                      S.Sizes = P.Sizes, P.Buffers, P.MaySplit);
    return Ranked;
  };
  Refusals Refused;
  Graph G = assignMatmuls(
      M->Function, Guards(), /*Strict=*/false,
      [&](ArrayRef<MatmulSize> Chain) {
        return chooseMatmul(Chain, S.T, /*HasLibrary=*/false,
                            /*MayStage=*/true);
      },
      stagedChunk(S.T));
  G = simplify(G, {.LibraryMatmul = true}, Guards());
  // Sorts have an estimate of their own.
  if (llvm::any_of(G.nodes(),
                   [](const Node &N) { return N.Opcode == Op::Sort; }))
    return 0;
  if (Error Err = scheduleAutomatically(G, Guards(), S.T, /*AliasViews=*/false,
                                        /*Candidate=*/0, Refused, Copy)
                      .takeError())
    return Err;
  return Count && S.Loops->HoldsWholeRows ? 0 : Count;
}

static Error readProgram(const json::Object &Fields, const Target &T,
                         Dataset &Data) {
  std::optional<StringRef> Name = Fields.getString("name"),
                           Program = Fields.getString("program");
  const json::Object *Times = Fields.getObject("nanoseconds");
  if (!Name || !Program || !Times)
    return invalid("a program needs 'name', 'program' and 'nanoseconds'");
  Sweep &S = Data.Sweeps.emplace_back(Name->str(), T);
  Expected<unsigned> Problems = findProblem(*Program, S);
  if (!Problems)
    return Problems.takeError();

  // Any further tilings are those of a kernel that combines partial results.
  llvm::StringMap<double> Micros;
  for (const auto &[Choice, Time] : *Times) {
    if (Time.getAsNumber().value_or(0) <= 0)
      return invalid("a time must be a positive number");
    Micros[StringRef(Choice).split(" | ").first] = *Time.getAsNumber() / 1e3;
  }
  if (*Problems == 1) {
    for (const AnyTiling &C : tilingsOf(*S.Problem, {}, /*All=*/true))
      if (auto Found = Micros.find(nameOf(C)); Found != Micros.end()) {
        S.Samples.push_back({C, Found->second});
        Micros.erase(Found);
      }
    Data.StaleSamples += Micros.size();
  }
  if (S.Samples.empty()) {
    Data.Sweeps.pop_back();
    ++Data.SkippedPrograms;
  }
  return Error::success();
}

/// \p Card is the target of the programs, which a line with a card changes.
static Error readLine(StringRef Line, std::optional<Target> &Card,
                      Dataset &Data) {
  Expected<json::Value> Parsed = json::parse(Line);
  if (!Parsed)
    return Parsed.takeError();
  const json::Object *Fields = Parsed->getAsObject();
  if (!Fields || (!Card && !Fields->get("card")))
    return invalid("expected an object from weft-bench --record, and first "
                   "one with a 'card'");
  if (!Fields->get("card"))
    return readProgram(*Fields, *Card, Data);
  if (Error Err = Target::get(Fields->getString("architecture").value_or(""))
                      .moveInto(Card))
    return Err;
  return Rates::parse(Line).moveInto(Card->Card);
}

Error Dataset::read(StringRef Text) {
  std::optional<Target> Card;
  unsigned Number = 0;
  Text.consume_front("\xEF\xBB\xBF");
  for (StringRef Line : llvm::split(Text, '\n'))
    if (++Number; !Line.trim().empty())
      if (Error Err = readLine(Line, Card, *this))
        return invalid("line " + llvm::Twine(Number) + ": " +
                       llvm::toString(std::move(Err)));
  return Error::success();
}
