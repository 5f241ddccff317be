//===- Compiled.cpp - What the compiler decides for a program -------------===//
#include "Support/Compiled.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/JSON.h"

using namespace weft;
namespace json = llvm::json;

Module weft::parsed(StringRef Text) {
  Module M;
  EXPECT_TRUE(succeeds(parseModule(Text).moveInto(M))) << Text.str();
  return M;
}

static std::string block(StringRef Statements) {
  return " {\n" +
         llvm::join(llvm::to_vector(llvm::split(Statements, "; ")), "\n") +
         "\n}\n";
}

std::string weft::program(StringRef Inputs, StringRef Body) {
  return "func f(" + Inputs.str() + ")" + block(Body);
}

std::string weft::scheduled(StringRef Function, StringRef Commands) {
  return Function.str() + "schedule" + block(Commands);
}

Expected<Compilation> weft::tryCompile(StringRef Text,
                                       const RunOptions &Options) {
  // Smaller kernels would hide the scheduler's fault.
  CompileOptions Compile = Options.Compile;
  Compile.CutRefusedKernels = false;
  return Compilation::create(parsed(Text), Options.Sizes,
                             cantFail(Target::get(Options.Architecture)),
                             Compile);
}

Compiled::Compiled(StringRef Text, const RunOptions &Options) {
  EXPECT_TRUE(succeeds(tryCompile(Text, Options).moveInto(Done))) << Text.str();
  if (Done)
    Plan = Done->launchPlan();
}

std::string Compiled::emit(StringRef Stage) const {
  std::string Text;
  EXPECT_TRUE(
      succeeds(Done ? Done->emit(Stage).moveInto(Text) : Error::success()));
  return Text;
}

std::string Compiled::report(const llvm::Twine &Path) const {
  json::Value Root = cantFail(json::parse(Done ? emit("report") : "{}"));
  const json::Value *At = &Root;
  std::string Keys = Path.str();
  for (StringRef Key : llvm::split(Keys, '/')) {
    size_t Index;
    if (const json::Object *Fields = At->getAsObject())
      At = Fields->get(Key);
    else if (const json::Array *Items = At->getAsArray();
             Items && llvm::to_integer(Key, Index) && Index < Items->size())
      At = &(*Items)[Index];
    else
      At = nullptr;
    if (!At)
      return "";
  }
  return At->getAsString() ? At->getAsString()->str()
                           : llvm::formatv("{0}", *At).str();
}

std::string Compiled::storage(StringRef Tensor) const {
  std::string Entry = "kernels/0/tensors/" + Tensor.str();
  return report(Entry).empty()
             ? ""
             : report(Entry + "/elements") + " in " + report(Entry + "/memory");
}

Counters weft::checkRoundTrip(StringRef Text, const RunOptions &Options) {
  Compiled First(Text, Options);
  std::string Printed = First.emit("schedule");
  EXPECT_TRUE(Compiled(Printed, Options).emit("llvm") == First.emit("llvm"))
      << "other code comes from\n"
      << Printed;
  return checkProgram(Text, Options);
}
