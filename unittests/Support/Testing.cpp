//===- Testing.cpp - What all tests share ---------------------------------===//
#include "Support/Testing.h"
#include "llvm/FileCheck/FileCheck.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/FileUtilities.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/Program.h"
#include "llvm/Support/SourceMgr.h"

using namespace llvm;

testing::AssertionResult weft::matchesFileCheck(StringRef Text,
                                                StringRef Patterns) {
  std::string Log;
  raw_string_ostream OS(Log);
  SourceMgr Sources;
  Sources.setDiagHandler(
      [](const SMDiagnostic &D, void *To) {
        D.print(nullptr, *static_cast<raw_ostream *>(To), /*ShowColors=*/false);
      },
      &OS);
  FileCheck Checker({});
  auto Add = [&](StringRef Contents, StringRef Name) {
    SmallString<0> Storage;
    StringRef Canonical = Checker.CanonicalizeFile(
        *MemoryBuffer::getMemBufferCopy(Contents), Storage);
    unsigned Id = Sources.AddNewSourceBuffer(
        MemoryBuffer::getMemBufferCopy(Canonical, Name), SMLoc());
    return Sources.getMemoryBuffer(Id)->getBuffer();
  };
  if (!Checker.readCheckFile(Sources, Add(Patterns, "patterns")) &&
      Checker.checkInput(Sources, Add(Text, "text")))
    return testing::AssertionSuccess();
  return testing::AssertionFailure() << Log << "in:\n" << Text.str();
}

static ErrorOr<std::string> findPtxas() {
  if (sys::fs::can_execute(WEFT_PTXAS))
    return std::string(WEFT_PTXAS);
  return sys::findProgramByName("ptxas"); // The tests may have been copied.
}

bool weft::hasPtxas() { return bool(findPtxas()); }

testing::AssertionResult weft::ptxasAccepts(StringRef PTX,
                                            StringRef Architecture) {
  ErrorOr<std::string> Ptxas = findPtxas();
  SmallString<64> Source, Log;
  int File;
  if (!Ptxas || sys::fs::createTemporaryFile("weft", "ptx", File, Source) ||
      sys::fs::createTemporaryFile("weft", "log", Log))
    return testing::AssertionFailure() << "cannot run ptxas";
  FileRemover RemoveSource(Source), RemoveLog(Log);
  raw_fd_ostream(File, /*shouldClose=*/true) << PTX;
  std::string Name = Architecture.str() + (PTX.contains("sm_90a") ? "a" : "");
  int Status = sys::ExecuteAndWait(
      *Ptxas, {*Ptxas, "-v", "-arch", Name, "-o", "/dev/null", Source},
      std::nullopt, {std::nullopt, Log.str(), Log.str()});
  std::unique_ptr<MemoryBuffer> Messages =
      cantFail(errorOrToExpected(MemoryBuffer::getFile(Log)));
  // This is how ptxas says that it has serialised a wgmma.
  if (!Status && !Messages->getBuffer().contains("Performance Loss"))
    return testing::AssertionSuccess();
  return testing::AssertionFailure() << Messages->getBuffer().str();
}
