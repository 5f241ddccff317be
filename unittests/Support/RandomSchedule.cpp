//===- RandomSchedule.cpp - Seeded schedule commands ----------------------===//
// Nothing is checked here: the tests want refusals too.
#include "Support/Generator.h"
#include "llvm/ADT/StringExtras.h"

using namespace weft;
using namespace weft::generator;

void Generator::addLoopCommand(Value &T) {
  string Axis = text(below(T.Loops)), Line;
  int Kind = below(20);
  if (Kind < 6) {
    Line =
        fill("split({}, {}, {}{})", {T.Name, Axis, chance(10) ? "outer=" : "",
                                     word("1 2 2 3 4 4 8 32")});
    ++T.Loops;
  } else if (Kind < 9 && T.Loops > 1) {
    Line = fill("merge({}, {})", {T.Name, text(below(--T.Loops))});
  } else if (Kind < 11) {
    Line = fill("reorder({}, {})", {T.Name, list(permutation(T.Loops))});
  } else if (Kind < 12) {
    Line =
        chance(60) ? fill("resize({}, {}, {}, {})",
                          {T.Name, Axis, word("0 1 3 -1"), word("0 1 2 -1")})
        : chance(70)
            ? fill("reverse({}, {})", {T.Name, Axis})
            : fill("align({}, {}, 4{})",
                   {T.Name, Axis, chance(70) ? "" : ", " + word("1 3 6 13")});
  } else {
    Line = fill(
        "parallelize({}, {}, {})",
        {T.Name, Axis,
         word("grid grid thread thread thread unroll vector cluster serial")});
  }
  P.Schedule->push_back(Line);
}

/// Makes a tensor of \p T with \p Command.
void Generator::addTensor(const string &Command, Value T, const string &Rest) {
  string Fresh = "c" + text(P.Schedule->size());
  P.Schedule->push_back(fill("{} = {}({}{})", {Fresh, Command, T.Name, Rest}));
  T.Name = Fresh;
  Values.push_back(T);
}

/// A command that names no tensor's loops.
void Generator::addKernelCommand(const Value &T) {
  const Value &Other = Values[below(Values.size())];
  int Kind = below(8);
  string Line = "inline_most()";
  if (Kind < 3) {
    Line = fill("{}({}{})", {word("kernel kernel part"), T.Name,
                             chance(80) ? "" : ", recomputes=" + Other.Name});
  } else if (Kind < 4) {
    Line = fill("min_blocks({})", {word("1 2 8 32")});
  } else if (Kind < 5 && !P.Sizes.empty()) {
    // The second call of a case has at most twice the size, or 8 more.
    auto Symbol = std::next(P.Sizes.begin(), below(P.Sizes.size()));
    Line =
        fill("assume({} <= {})", {Symbol->first, text(2 * Symbol->second + 8)});
  }
  P.Schedule->push_back(Line);
}

void Generator::addCommand() {
  // Commands interact most through the tensors that other commands have made.
  size_t Made = Values.size() - FirstMade;
  Value &T = Made && chance(40) ? Values[FirstMade + below(Made)]
                                : Values[below(Values.size())];
  const Value &Other = Values[below(Values.size())];
  string Line;
  int Kind = below(24);
  if (Kind < 8)
    return addLoopCommand(T);
  if (Kind < 10) {
    Line = fill("set_loop_domain({}, like={})", {T.Name, Other.Name});
    T.Loops = Other.Loops;
  } else if (Kind < 12) {
    Line = fill("inline_at({}, {})", {T.Name, text(below(T.Loops + 2) - 1)});
  } else if (Kind < 14) {
    Line = fill("set_memory({}, {})",
                {T.Name, word("shared shared register global")});
  } else if (Kind < 15) {
    Line = fill("set_allocation_order({}, {})",
                {T.Name, list(permutation(T.rank()))});
  } else if (Kind < 17) {
    Line = fill("{}({})",
                {word("propagate recompute prefetch defer stream"), T.Name});
  } else if (Kind < 18) {
    Line = fill("propagate({}, to={})", {T.Name, Other.Name});
  } else if (Kind < 20) {
    return addKernelCommand(T);
  } else if (Kind < 21) {
    return addTensor("rfactor", T, fill(", [{}]", {text(below(T.Loops))}));
  } else {
    return addTensor(word("cache_after cache_after cache_before cache_fork"),
                     T);
  }
  P.Schedule->push_back(Line);
}

/// Commands at random seldom add up to an asynchronous or a prefetched copy.
void Generator::addFetch() {
  string Name = P.Parameters[below(P.Parameters.size())].Name;
  auto Input =
      llvm::find_if(Values, [&](const Value &V) { return V.Name == Name; });
  if (Input == Values.end())
    return;
  addTensor("cache_after", *Input);
  Value Cache = Values.back();
  string Lines[] = {fill("prefetch({})", {Cache.Name}),
                    fill("set_memory({}, shared)", {Cache.Name}),
                    fill("inline_at({}, {})",
                         {Cache.Name, text(below(Cache.Loops + 1) - 1)})};
  for (int64_t Which : permutation(std::size(Lines)))
    if (chance(65))
      P.Schedule->push_back(Lines[Which]);
}

/// Commands at random seldom add up to a reduction in two steps.
void Generator::addPartialReduction() {
  Value X = Values[below(FirstMade)];
  if (!X.rank())
    return;
  int64_t Along = below(X.rank());
  Value Total{"total", X.Type, {}, X.rank()};
  if (valueOf(X.Extents[Along]) == 0)
    return;
  P.Statements.push_back(
      {Total.Name,
       fill("{}({}, {})", {word("sum max argmax"), X.Name, text(Along)})});
  P.Results.push_back(chance(75) ? "total" : "total + 1");
  if (chance(50))
    P.Schedule->push_back(
        fill("align(total, {}, {})", {text(below(X.rank())), word("2 3 4 8")}));
  P.Schedule->push_back(
      fill("split(total, {}, {}{})",
           {text(Along), chance(30) ? "outer=" : "", word("2 3 4 8")}));
  ++Total.Loops;
  for (int Count = below(4); Count--;)
    addLoopCommand(Total);
  if (chance(70))
    P.Schedule->push_back("propagate(total)");
  P.Schedule->push_back(fill("partial = rfactor(total, [{}])",
                             {chance(30) ? "" : text(Along + below(2))}));
  Value Partial = Total;
  Partial.Name = "partial";
  for (int Count = below(3); Count--;)
    addLoopCommand(Partial);
  if (chance(30))
    P.Schedule->push_back("propagate(" + word("partial total") + ")");
  if (chance(60))
    P.Schedule->push_back("defer(total)");
}

/// A kernel must be right with any subset of the passes.
void Generator::addDisable() {
  SmallVector<StringRef> Passes;
#define PASS(Id, Name)                                                         \
  if (chance(35))                                                              \
    Passes.push_back(Name);
#include "weft/KernelIR/Passes.def"
  P.Schedule->insert(P.Schedule->begin() + below(P.Schedule->size() + 1),
                     fill("disable([{}])", {llvm::join(Passes, ", ")}));
}

/// Like a person, mostly shape one tensor's loops and let the others follow.
void Generator::addSchedule() {
  P.Schedule.emplace();
  FirstMade = Values.size();
  if (chance(25))
    addFetch();
  if (chance(25)) {
    addPartialReduction();
  } else if (chance(80)) {
    Value &Reference =
        chance(60) ? Values.back() : Values[below(Values.size())];
    for (int Count = 1 + below(7); Count--;)
      addLoopCommand(Reference);
    if (chance(80))
      P.Schedule->push_back("propagate(" + Reference.Name + ")");
  }
  for (int Count = below(10); Count--;)
    chance(12) ? addFetch() : addCommand();
  if (chance(60))
    P.Schedule->push_back("inline_most()");
  if (chance(30))
    addDisable();
}

/// Commands at random never add up to the loops that `tensorize` needs, so this
/// draws a product with them. The commands around it are as random as any.
void Generator::addTensorized() {
  DType Type =
      pick({DType::BF16, DType::F16, DType::BF16, DType::F16, DType::I8});
  Expr Rows, Depth, Columns;
  if (Large) {
    Rows = size("M", {8, 64, 70, 128, 200});
    Depth = size("K", {1, 8, 9, 16, 24, 40}) * (16 / sizeOf(Type));
    Columns = size("N", {1, 4, 8, 9, 16}) * 8;
  } else {
    Rows = size("M", {1, 5, 8, 16, 17, 32, 40});
    Depth =
        chance(50) ? size("K", {1, 2, 3}) * 32 : size("K", {3, 16, 24, 48, 65});
    Columns = size("N", {3, 8, 16, 20, 32});
  }
  Value X = chance(Large ? 95 : 70) ? input(Type, {Rows, Depth})
                                    : activations(Type, {Rows, Depth}),
        W = weights(Type, Depth, Columns);
  Value Sum =
      define(!isFloat(Type) ? "matmul({}, {}, dtype=i32)"
             : chance(50)   ? "{} @ {}"
                            : "sum(astype({}, f32)[:, :, none] * astype({}, "
                              "f32), 1)",
             {X.Name, W.Name});
  addEpilogue(Sum, chance(40));
  addResults();
  P.Schedule.emplace();
  FirstMade = Values.size();
  auto Add = [&](StringRef Pattern, std::initializer_list<string> Parts) {
    P.Schedule->push_back(fill(Pattern, Parts));
  };

  // The loops start as rows, depth and columns. Each is split in two.
  string Name = Sum.Name;
  bool Tall = chance(50);
  string Left = Large ? "64" : "16",
         Right = Large ? word("8 24 32 64 64 128") : "8";
  Add("split({}, 2, {})", {Name, Tall ? Right : Left});
  Add("split({}, 1, {})", {Name, Large ? word("16 64 64 64 128") : "16"});
  Add("split({}, 0, {})", {Name, Tall ? Left : Right});
  AxisList Order = chance(75) ? AxisList{0, 2, 1} : permutation(3);
  for (int64_t &Loop : Order)
    Loop *= 2;
  Order.append({Tall ? 1 : 5, Tall ? 5 : 1, 3});
  Add("reorder({}, {})", {Name, list(Order)});
  Sum.Loops = 3;
  for (int Count = pick({0, 0, 1, 2}); Count--;)
    addLoopCommand(Sum);
  for (int64_t Loop = 0; Loop < Sum.Loops; ++Loop)
    if (chance(60))
      Add("parallelize({}, {}, {})",
          {Name, text(Loop),
           word(Loop < 2 ? "grid grid thread unroll"
                : Large  ? "serial serial serial unroll cluster"
                         : "thread unroll cluster")});
  bool Follows = chance(30);
  if (Follows)
    Add("propagate({})", {Name});
  Add("tensorize({}, {}mma_{}{})",
      {Name, Large ? word("wg staged_") : "",
       nameOf(chance(97) ? Type : DType::F16).str(),
       Large ? fill(", stages={}, run={}", {word("1 2 3 4"), word("2 2 8")})
             : ""});
  if (chance(20))
    Add("partial = rfactor({}, [{}-1])", {Name, chance(50) ? "2, " : ""});
  if (!Follows && chance(70))
    Add("propagate({})", {Name});
  for (const ProgramText::Definition &D : P.Statements)
    if (chance(50))
      Add("recompute({})", {D.Name});
  for (const ProgramText::Definition &D : P.Parameters)
    if (chance(40))
      Add("stream({})", {D.Name});
  for (int Count = pick({0, 0, 1, 3}); Count--;)
    chance(25) ? addFetch() : addCommand();
  if (chance(80))
    Add("inline_most()", {});
  if (chance(30))
    addDisable();
}
