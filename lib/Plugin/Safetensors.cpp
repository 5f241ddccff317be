//===- Safetensors.cpp - The safetensors file format ----------------------===//
// A file is the length of a JSON header, that header, and the tensors' bytes.
#include "Plugin.h"
#include "llvm/Support/Endian.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/JSON.h"
#include "llvm/Support/MemoryBuffer.h"

using namespace weft;
using namespace weft::plugin;
namespace json = llvm::json;

namespace {
struct TensorFile {
  /// Both are empty if the contents are the host's.
  std::string Path;
  std::unique_ptr<llvm::WritableMemoryBuffer> Mapping;
  /// The header. An entry is checked only when its tensor is asked for.
  std::map<std::string, json::Value> Entries;
  std::vector<const char *> Names;
  /// What follows the header.
  StringRef Data;
};

struct StoredTensor : DLManagedTensor {
  std::shared_ptr<const TensorFile> File;
  std::vector<int64_t> Extents;
};
} // namespace

struct WeftOpaqueSafetensors {
  std::shared_ptr<const TensorFile> Shared;
};

/// The one entry of a header that is not a tensor.
static constexpr llvm::StringLiteral Metadata = "__metadata__";

/// In the order of DType.
static constexpr StringRef TypeNames[] = {
    "BOOL", "I8",      "I16",     "I32", "I64",  "U8",  "U16", "U32",
    "U64",  "F8_E4M3", "F8_E5M2", "F16", "BF16", "F32", "F64"};

static Error damaged(const Twine &Message) {
  return makeError(ErrorCode::IO, Message);
}

/// LLVM's JSON parser recurses, and a header needs three levels.
static bool isShallow(StringRef Text) {
  int Depth = 0;
  bool InString = false;
  for (size_t I = 0; I < Text.size() && Depth <= 64; ++I) {
    char C = Text[I];
    InString ^= C == '"';
    if (InString)
      I += C == '\\';
    else
      Depth += (C == '[' || C == '{') - (C == ']' || C == '}');
  }
  return Depth <= 64;
}

static Error readTensor(const json::Value &Entry, StringRef Name,
                        StringRef Data, StoredTensor &Into) {
  std::string TypeName;
  std::vector<int64_t> Offsets;
  json::Path::Root Root;
  json::ObjectMapper Fields(Entry, Root);
  if (!Fields || !Fields.map("dtype", TypeName) ||
      !Fields.map("shape", Into.Extents) ||
      !Fields.map("data_offsets", Offsets))
    return damaged("tensor '" + Name + "': " + toString(Root.getError()));
  const StringRef *Known = llvm::find(TypeNames, TypeName);
  if (Known == std::end(TypeNames))
    return damaged("tensor '" + Name + "' has the unsupported type " +
                   TypeName);
  if (Offsets.size() != 2 || Offsets[0] < 0 || Offsets[1] < Offsets[0])
    return damaged("tensor '" + Name + "' has bad data_offsets");
  if (uint64_t(Offsets[1]) > Data.size())
    return damaged("the file is cut off: tensor '" + Name + "' ends at byte " +
                   Twine(Offsets[1]) + " of " + Twine(Data.size()));

  auto Type = DType(Known - TypeNames);
  uint64_t IfNotEmpty = sizeOf(Type);
  for (int64_t Extent : Into.Extents)
    IfNotEmpty =
        llvm::SaturatingMultiply<uint64_t>(IfNotEmpty, Extent ? Extent : 1);
  uint64_t Bytes = llvm::is_contained(Into.Extents, 0) ? 0 : IfNotEmpty;
  if (IfNotEmpty > INT64_MAX || Bytes != uint64_t(Offsets[1] - Offsets[0]))
    return damaged("the shape of tensor '" + Name + "' does not fit its " +
                   Twine(Offsets[1] - Offsets[0]) + " bytes");
  StringRef Contents = Data.slice(Offsets[0], Offsets[1]);
  if (Type == DType::Bool &&
      llvm::any_of(Contents, [](uint8_t B) { return B > 1; }))
    return damaged("tensor '" + Name +
                   "' holds a bool that is neither 0 nor 1");
  Into.dl_tensor = describe(Type, Into.Extents, {}, HostDevice);
  Into.dl_tensor.data = const_cast<char *>(Contents.data());
  return Error::success();
}

static Error readHeader(StringRef Contents, TensorFile &File) {
  if (Contents.size() < 8)
    return damaged("the file is cut off: it has no header");
  uint64_t Length = llvm::support::endian::read64le(Contents.data());
  if (Length > 100'000'000) // The format's own limit.
    return damaged("not a safetensors file: its header would be over 100 MB");
  if (Length > Contents.size() - 8)
    return damaged("the file is cut off inside its header");
  StringRef Text = Contents.substr(8, Length).rtrim(StringRef(" \0", 2));
  if (!isShallow(Text))
    return damaged("the header nests more than 64 levels deep");
  Expected<json::Value> Header = json::parse(Text);
  if (!Header)
    return damaged("the header is not JSON: " + toString(Header.takeError()));
  if (!Header->getAsObject())
    return damaged("the header is not a JSON object");

  File.Data = Contents.substr(8 + Length);
  for (auto &[Name, Entry] : *Header->getAsObject())
    if (StringRef(Name) != Metadata)
      File.Entries.emplace(Name.str(), std::move(Entry));
  for (const auto &[Name, Entry] : File.Entries)
    File.Names.push_back(Name.c_str());
  return Error::success();
}

static Error mapFile(TensorFile &File) {
  auto Unreadable = [](std::error_code Cause) {
    return damaged("cannot read the file: " + Cause.message());
  };
  llvm::sys::fs::file_status Status;
  if (std::error_code Cause = status(File.Path, Status))
    return Unreadable(Cause);
  // A device or a pipe may never end.
  if (!is_regular_file(Status))
    return damaged("it is not a regular file");
  auto Mapped = llvm::WritableMemoryBuffer::getFile(File.Path);
  if (!Mapped)
    return Unreadable(Mapped.getError());
  File.Mapping = std::move(*Mapped);
  return readHeader(File.Mapping->getMemBufferRef().getBuffer(), File);
}

/// Starts the message of \p Err with the file's path, if it has one.
static Error inFile(const TensorFile &File, Error Err) {
  return File.Path.empty()
             ? std::move(Err)
             : damaged(File.Path + ": " + toString(std::move(Err)));
}

Error plugin::openSafetensors(const char *Path, WeftSafetensorsRef *File) {
  WEFT_REQUIRE(Path);
  WEFT_REQUIRE(File);
  auto Opened = std::make_shared<TensorFile>();
  Opened->Path = Path;
  if (Error Err = mapFile(*Opened))
    return inFile(*Opened, std::move(Err));
  *File = new WeftOpaqueSafetensors{std::move(Opened)};
  return Error::success();
}

Error plugin::parseSafetensors(const void *Data, size_t Size,
                               WeftSafetensorsRef *File) {
  WEFT_REQUIRE(Data || !Size);
  WEFT_REQUIRE(File);
  auto Parsed = std::make_shared<TensorFile>();
  if (Error Err = readHeader({static_cast<const char *>(Data), Size}, *Parsed))
    return Err;
  *File = new WeftOpaqueSafetensors{std::move(Parsed)};
  return Error::success();
}

void plugin::releaseSafetensors(WeftSafetensorsRef File) { delete File; }

Error plugin::listTensors(WeftSafetensorsRef File, const char *const **Names,
                          size_t *NumNames) {
  WEFT_REQUIRE(File);
  WEFT_REQUIRE(Names);
  WEFT_REQUIRE(NumNames);
  *Names = File->Shared->Names.data();
  *NumNames = File->Shared->Names.size();
  return Error::success();
}

Error plugin::findTensor(WeftSafetensorsRef File, const char *Name,
                         DLManagedTensor **Tensor) {
  WEFT_REQUIRE(File);
  WEFT_REQUIRE(Name);
  WEFT_REQUIRE(Tensor);
  const TensorFile &From = *File->Shared;
  auto Entry = From.Entries.find(Name);
  if (Entry == From.Entries.end())
    return inFile(From,
                  damaged(Twine("the file has no tensor '") + Name + "'"));
  auto Found = std::make_unique<StoredTensor>();
  if (Error Err = readTensor(Entry->second, Name, From.Data, *Found))
    return inFile(From, std::move(Err));
  Found->File = File->Shared;
  Found->deleter = [](DLManagedTensor *Self) {
    delete static_cast<StoredTensor *>(Self);
  };
  *Tensor = Found.release();
  return Error::success();
}

Error plugin::writeSafetensors(WeftContextRef Context, const char *const *Names,
                               const DLTensor *Tensors, size_t NumTensors,
                               WeftWriteCallback Write, void *User) {
  WEFT_REQUIRE(Context);
  WEFT_REQUIRE(Names || !NumTensors);
  WEFT_REQUIRE(Tensors || !NumTensors);
  WEFT_REQUIRE(Write);
  // With the widest types first, every tensor is aligned and there are no gaps.
  auto Order = llvm::to_vector(llvm::seq(NumTensors));
  llvm::stable_sort(Order, [&](size_t A, size_t B) {
    return Tensors[A].dtype.bits > Tensors[B].dtype.bits;
  });
  std::vector<HostTensor> Values;
  json::Object Entries;
  int64_t End = 0;
  for (size_t I : Order) {
    WEFT_REQUIRE(Names[I]);
    StringRef Name = Names[I];
    if (!json::isUTF8(Name) || Name == Metadata || Entries.get(Name))
      return invalidArgument("the name '" + Name +
                             "' is given twice, reserved or not UTF-8");
    HostTensor &T = Values.emplace_back();
    if (Error Err = download(*Context->Shared, Tensors[I], /*Queue=*/nullptr)
                        .moveInto(T))
      return Err;
    int64_t Begin = std::exchange(End, End + T.Bytes.size());
    Entries[Name] = json::Object{{"dtype", TypeNames[unsigned(T.Type)]},
                                 {"shape", json::Array(T.Extents)},
                                 {"data_offsets", {Begin, End}}};
  }
  std::string Header;
  llvm::raw_string_ostream(Header) << json::Value(std::move(Entries));
  Header.resize(llvm::alignTo(Header.size(), 8), ' ');
  llvm::support::ulittle64_t Length(Header.size());
  Write(User, &Length, sizeof(Length));
  Write(User, Header.data(), Header.size());
  for (const HostTensor &T : Values)
    if (!T.Bytes.empty())
      Write(User, T.Bytes.data(), T.Bytes.size());
  return Error::success();
}
