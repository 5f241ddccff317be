//===- weft-run.cpp - Runs a program --------------------------------------===//
#include "Support/Tool.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/JSON.h"

using namespace weft;
using namespace weft::tool;

static std::vector<Array> loadInputs(const Function &F, StringRef Path,
                                     Call C) {
  std::unique_ptr<llvm::MemoryBuffer> File = readFile(Path);
  WeftFunctionInfo Info = F.describe();
  Source Place = {Path.str(), ""};
  Safetensors Tensors = Place.take(Safetensors::parse(File->getBuffer()));
  std::vector<Array> Stored;
  for (size_t I = 0; I < Info.NumInputs; ++I)
    Stored.push_back(Place.take(Tensors.find(Info.InputNames[I])));
  std::vector<DLTensor> Views = views(Stored);
  C.Inputs = Views.data();
  C.NumInputs = Views.size();
  return Place.take(F.createInputs(C));
}

static llvm::json::Value statistics(StringRef Device, bool Simulated,
                                    const WeftCounters &Count) {
  llvm::json::Object Stats{{"device", Device}, {"launches", Count.Launches}};
  if (Simulated) {
    Stats["bytes_read"] = Count.BytesRead;
    Stats["bytes_written"] = Count.BytesWritten;
    Stats["sectors_read"] = Count.SectorsRead;
    Stats["sectors_written"] = Count.SectorsWritten;
    Stats["bank_conflicts"] = Count.BankConflicts;
  }
  return Stats;
}

int main(int Argc, const char **Argv) {
  CommandLine Line;
  cl::cat Own(Line.Category);
  cl::value_desc IsFile("FILE");
  cl::opt<std::string> File(cl::Positional, cl::Required, cl::desc("FILE"),
                            Own);
  DeviceOption DeviceChoice(Line.Category);
  cl::opt<std::string> InputFile(
      "inputs", IsFile, Own,
      cl::desc("Safetensors file with the inputs by name (default random)"));
  cl::opt<std::string> OutputFile(
      "outputs", IsFile, Own,
      cl::desc("Safetensors file for the outputs, named 0, 1, ..."));
  cl::getRegisteredOptions()["stats"]->removeArgument(); // LLVM has one too.
  cl::opt<std::string> StatsFile(
      "stats", IsFile, Own,
      cl::desc("JSON file for the launches and the simulator's counters"));
  cl::opt<bool> Check("check", Own, cl::desc("Compare with the interpreter"));
  cl::opt<uint64_t> Seed("seed", cl::value_desc("N"), Own,
                         cl::desc("Of the random inputs"));
  Line.parse({Argv, size_t(Argc)},
             R"(Runs a .weft file on a GPU or on the simulator.

EXAMPLE: weft-run examples/rmsnorm.weft --check --outputs out.safetensors
)");
  std::vector<WeftSize> Sizes = Line.sizes();

  Source Program = Source::read(File);
  Context Owner = Line.createContext();
  Function F =
      Program.take(Function::parse(Owner, Program.Text, Line.compileOptions()));
  DLDevice Device = DeviceChoice.choose(Owner);
  bool Simulated = Device.device_type == kDLCPU;
  std::string DeviceName = Simulated
                               ? "simulator (" + Line.Arch + ")"
                               : Program.take(Owner.describe(Device)).Name;

  Call Setup = Call().on(Device).with(Sizes);
  std::vector<Array> Inputs = InputFile.empty()
                                  ? Program.take(F.createInputs(Setup, Seed))
                                  : loadInputs(F, InputFile, Setup);
  std::vector<DLTensor> Views = views(Inputs);
  WeftCounters Count = {sizeof(WeftCounters)};
  Call C = Call(Views).on(Device).with(Sizes);
  C.Counters = &Count;
  uint64_t Undecided = 0;
  std::vector<Array> Outputs =
      Program.take(Check ? F.check(C, &Undecided) : F.run(C));
  Program.take(Owner.wait(Device));

  if (!OutputFile.empty()) {
    Safetensors::Entries Numbered;
    for (const Array &Output : Outputs)
      Numbered.emplace_back(std::to_string(Numbered.size()), Output);
    // Exiting in the midst of writeFile() would leave its temporary behind.
    std::string Contents;
    Program.take(Safetensors::write(
        Owner, Numbered, [&](std::string_view Bytes) { Contents += Bytes; }));
    writeFile(OutputFile, [&](llvm::raw_ostream &OS) { OS << Contents; });
  }
  if (!StatsFile.empty())
    writeFile(StatsFile, [&](llvm::raw_ostream &OS) {
      OS << llvm::formatv("{0:2}\n", statistics(DeviceName, Simulated, Count));
    });
  (OutputFile == "-" || StatsFile == "-" ? llvm::errs() : llvm::outs())
      << F.describe().Name << " ran on " << (Simulated ? "the " : "")
      << DeviceName << " in " << Count.Launches
      << (Count.Launches == 1 ? " launch" : " launches")
      << (Check ? ", and matches the interpreter\n" : "\n");
  if (Undecided)
    llvm::errs()
        << "warning: " << Undecided
        << " elements depend so strongly on rounding that any value passes\n";
}
