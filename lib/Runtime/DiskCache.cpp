//===- DiskCache.cpp - Compiled code between processes --------------------===//
#include "DiskCache.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/CachePruning.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/Path.h"
#include "llvm/Support/raw_ostream.h"
#include "llvm/Support/xxhash.h"
#include <link.h>
#include <random>

using namespace llvm;
using namespace weft;

std::string weft::digest(StringRef Data) {
  XXH128_hash_t Hash = xxh3_128bits(arrayRefFromStringRef(Data));
  return toHex(StringRef(reinterpret_cast<char *>(&Hash), sizeof(Hash)),
               /*LowerCase=*/true);
}

/// The linker puts the ELF header of the file that holds this code here.
extern const ElfW(Ehdr) OwnHeader __asm__("__ehdr_start")
    __attribute__((visibility("hidden")));

/// The file's notes, among which is the linker's hash of all of it.
static std::string readBuildId() {
  const char *Start = reinterpret_cast<const char *>(&OwnHeader);
  std::string Notes;
  for (const ElfW(Phdr) &Segment :
       ArrayRef(reinterpret_cast<const ElfW(Phdr) *>(Start + OwnHeader.e_phoff),
                OwnHeader.e_phnum))
    if (Segment.p_type == PT_NOTE)
      Notes.append(Start + Segment.p_offset, Segment.p_filesz);
  return Notes;
}

DiskCache::DiskCache(std::string Directory, uint64_t MaxBytes)
    : Directory(std::move(Directory)), BuildId(readBuildId()),
      MaxBytes(MaxBytes) {
  if (!MaxBytes)
    this->Directory.clear();
}

std::string DiskCache::pathOf(StringRef Key) const {
  // pruneCache() removes no file that lacks this prefix.
  return Directory + "/llvmcache-" + digest((BuildId + Key).str());
}

/// Covers the name too, so that an entry under another's name is refused.
static std::string checksum(StringRef Path, StringRef Data) {
  return digest((sys::path::filename(Path) + Data).str());
}

std::optional<std::string> DiskCache::read(StringRef Key) const {
  std::string Path = pathOf(Key);
  sys::fs::file_status Status;
  if (Directory.empty() || sys::fs::status(Path, Status) ||
      !sys::fs::is_regular_file(Status) || Status.getSize() > MaxBytes)
    return std::nullopt;
  auto File = MemoryBuffer::getFile(Path, /*IsText=*/false,
                                    /*RequiresNullTerminator=*/true,
                                    /*IsVolatile=*/true);
  if (!File)
    return std::nullopt;
  auto [Sum, Data] = (*File)->getBuffer().split('\n');
  if (Sum != checksum(Path, Data))
    return std::nullopt;
  return Data.str();
}

void DiskCache::write(StringRef Key, StringRef Data) {
  // Entries are code that will run, so they are the owner's alone.
  using sys::fs::perms;
  if (Directory.empty() ||
      sys::fs::create_directories(Directory, true, perms::owner_all))
    return;
  // LLVM's own atomic writes would install signal handlers in the host.
  std::string Path = pathOf(Key);
  std::string Temporary = Path + "." + utohexstr(std::random_device()());
  int Descriptor;
  if (sys::fs::openFileForWrite(Temporary, Descriptor, sys::fs::CD_CreateNew,
                                sys::fs::OF_None,
                                perms::owner_read | perms::owner_write))
    return;
  raw_fd_ostream OS(Descriptor, /*shouldClose=*/true);
  OS << checksum(Path, Data) << '\n' << Data;
  OS.close();
  if (OS.has_error() || sys::fs::rename(Temporary, Path))
    (void)sys::fs::remove(Temporary);
  OS.clear_error();

  // Pruning looks at every file, so it waits for a minute, or until the cache
  // has grown by a sixteenth. It leaves room for that.
  uint64_t Slack = MaxBytes / 16;
  CachePruningPolicy Policy;
  Policy.Interval = std::chrono::minutes(1);
  Policy.Expiration = std::chrono::days(30);
  Policy.MaxSizeBytes = MaxBytes - Slack;
  if ((SincePruning += OS.tell()) > Slack) {
    SincePruning = 0;
    Policy.Interval = std::chrono::seconds(0);
  }
  pruneCache(Directory, Policy);
}
