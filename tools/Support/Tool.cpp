//===- Tool.cpp - What the command-line tools share -----------------------===//
#include "Support/Tool.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/Error.h"
#include "llvm/Support/FileSystem.h"

using namespace weft;
using namespace weft::tool;

void tool::fail(StringRef File, const Twine &Message) {
  llvm::errs() << File << (File.empty() ? "" : ": ") << "error: " << Message
               << '\n';
  std::exit(1);
}

void tool::failUsage(const Twine &Message) {
  llvm::errs() << "error: " << Message << "; see --help\n";
  std::exit(2);
}

std::unique_ptr<llvm::MemoryBuffer> tool::readFile(StringRef Path) {
  using llvm::sys::fs::file_type;
  // A device may never end.
  if (llvm::sys::fs::get_file_type(Path) == file_type::character_file)
    fail(Path, "cannot read a device");
  auto Buffer =
      llvm::MemoryBuffer::getFileOrSTDIN(Path, /*IsText=*/false,
                                         /*RequiresNullTerminator=*/false);
  if (!Buffer)
    fail(Path, "cannot read the file: " + Buffer.getError().message());
  return std::move(*Buffer);
}

void tool::writeFile(StringRef Path,
                     llvm::function_ref<void(llvm::raw_ostream &)> Write) {
  namespace fs = llvm::sys::fs;
  auto Fill = [&](llvm::raw_ostream &OS) {
    Write(OS);
    OS.flush();
    // A stream that is left with an error, such as a full disk, aborts.
    auto &File = static_cast<llvm::raw_fd_ostream &>(OS);
    std::error_code Code = File.error();
    File.clear_error();
    return llvm::errorCodeToError(Code);
  };
  // A new file takes the old one's place, so that it appears whole. It must not
  // take that of a link, a pipe or a device.
  auto Replace = [&]() -> llvm::Error {
    fs::file_status Old;
    llvm::SmallString<128> Target;
    if (Path == "-" || fs::status(Path, Old))
      return llvm::writeToOutput(Path, Fill);
    if (fs::is_regular_file(Old) && !fs::real_path(Path, Target)) {
      if (llvm::Error Err = llvm::writeToOutput(Target, Fill))
        return Err;
      return llvm::errorCodeToError(
          fs::setPermissions(Target, Old.permissions()));
    }
    std::error_code Code;
    llvm::raw_fd_ostream OS(Path, Code);
    return Code ? llvm::errorCodeToError(Code) : Fill(OS);
  };
  llvm::handleAllErrors(Replace(), [&](const llvm::ErrorInfoBase &E) {
    fail(Path, "cannot write the file: " + E.convertToErrorCode().message());
  });
}

Source Source::read(StringRef Path) {
  // Past its limit the parser refuses any text, so the rest is not needed.
  constexpr size_t Enough = 65 << 20;
  return {Path.str(), readFile(Path)->getBuffer().take_front(Enough).str()};
}

std::string Source::describe(const Error &Err) const {
  std::string Result;
  llvm::raw_string_ostream OS(Result);
  OS << Path;
  if (Err.line())
    OS << ':' << Err.line() << ':' << Err.column();
  OS << ": error: " << Err.message();
  // The library knows nothing of the tools' options.
  if (StringRef Name = Err.message();
      Name.consume_front("the size '") && Name.consume_back("' has no value"))
    OS << "; give it one with --dim " << Name << "=SIZE";
  OS << '\n';
  if (!Err.line())
    return Result;

  StringRef Line = Text;
  Line.consume_front("\xEF\xBB\xBF");
  for (unsigned I = 1; I < Err.line(); ++I)
    Line = Line.split('\n').second;
  Line = Line.split('\n').first.rtrim('\r');
  constexpr size_t Window =
      200; // Of a long line, only the part around the caret.
  size_t Caret = Err.column() ? Err.column() - 1 : 0;
  size_t Skipped = Caret > Window ? Caret - Window : 0;
  Line = Line.substr(Skipped, 2 * Window);
  for (char C : Line)
    OS << (uint8_t(C) < ' ' && C != '\t' ? '?' : C);
  OS << '\n';
  for (char C : Line.take_front(Caret - Skipped))
    if ((C & 0xC0) != 0x80) // Not the rest of a UTF-8 character.
      OS << (C == '\t' ? C : ' ');
  OS << "^\n";
  return Result;
}

void Source::take(const Error &Err) const {
  if (!Err)
    return;
  llvm::errs() << describe(Err);
  std::exit(1);
}

void CommandLine::parse(llvm::ArrayRef<const char *> Arguments,
                        StringRef Overview) {
  cl::HideUnrelatedOptions(Category);
  cl::SetVersionPrinter(
      [](llvm::raw_ostream &OS) { OS << "Weft " << api().Version << '\n'; });
  if (!cl::ParseCommandLineOptions(Arguments.size(), Arguments.data(), Overview,
                                   &llvm::errs()))
    std::exit(2);
}

Context CommandLine::createContext() const {
  Context Owner = Calibration.empty()
                      ? Context()
                      : *Context::create({{"calibration", Calibration}});
  // Opening a device reads the calibration.
  if (Expected<WeftDeviceInfo> Info = Owner.describe(Host); !Info)
    fail("", Info.error().message());
  return Owner;
}

Options CommandLine::compileOptions(unsigned Candidate) const {
  return {{"arch", Arch},
          {"strict", Strict ? "1" : "0"},
          {"batch_invariant", BatchInvariant ? "1" : "0"},
          {"library_matmul", NoLibrary ? "0" : "1"},
          {"candidate", std::to_string(Candidate)}};
}

std::vector<std::vector<WeftSize>> CommandLine::sweeps() {
  std::vector<std::vector<WeftSize>> Points(1);
  Names.clear();
  for (StringRef Dim : Dims) {
    auto [Name, Values] = Dim.split('=');
    if (llvm::is_contained(Names, Name))
      failUsage("--dim gives '" + Name + "' twice");
    const char *Kept = Names.emplace_back(Name).c_str();
    for (const std::vector<WeftSize> &Point : std::exchange(Points, {}))
      for (StringRef Text : llvm::split(Values, ',')) {
        int64_t Extent;
        if (Name.empty() || !llvm::to_integer(Text, Extent, 10) || Extent < 0)
          failUsage("--dim takes NAME=SIZE, not '" + Dim + "'");
        Points.emplace_back(Point).push_back({Kept, Extent});
        if (Points.size() > 100'000)
          failUsage("--dim lists more than 100,000 combinations");
      }
  }
  return Points;
}

std::vector<WeftSize> CommandLine::sizes() {
  std::vector<std::vector<WeftSize>> Points = sweeps();
  if (Points.size() != 1)
    failUsage("--dim takes one size for each name");
  return Points[0];
}

DeviceOption::DeviceOption(cl::OptionCategory &Category)
    : Chosen("device", cl::desc("Where to run"), cl::cat(Category),
             cl::values(
                 clEnumValN(Auto, "auto", "A GPU if there is one (default)"),
                 clEnumValN(CUDA, "cuda", "The first GPU"),
                 clEnumValN(Simulator, "sim", "The simulator"))) {}

DLDevice DeviceOption::choose(const Context &Owner) const {
  if (Chosen != CUDA)
    return Chosen == Auto ? Owner.bestDevice() : Host;
  if (Expected<WeftDeviceInfo> Info = Owner.describe(gpu()); !Info)
    fail("--device cuda", Info.error().message());
  return gpu();
}
