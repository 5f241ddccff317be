//===- Safetensors.cpp - The safetensors file format ----------------------===//
// A file is the length of a JSON header, that header, and the tensors' bytes.
#include "Support/Safetensors.h"
#include "llvm/ADT/Sequence.h"
#include "llvm/Support/EndianStream.h"
#include "llvm/Support/JSON.h"

using namespace weft;
using llvm::StringRef;
using llvm::Twine;
namespace json = llvm::json;

static constexpr std::pair<DType, const char *> TypeNames[] = {
    {DType::Bool, "BOOL"},      {DType::I8, "I8"},
    {DType::I16, "I16"},        {DType::I32, "I32"},
    {DType::I64, "I64"},        {DType::U8, "U8"},
    {DType::U16, "U16"},        {DType::U32, "U32"},
    {DType::U64, "U64"},        {DType::F8E4M3, "F8_E4M3"},
    {DType::F8E5M2, "F8_E5M2"}, {DType::F16, "F16"},
    {DType::BF16, "BF16"},      {DType::F32, "F32"},
    {DType::F64, "F64"}};

static Error damaged(const Twine &Message) {
  return {WeftErrorIO, Message.str()};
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

static Expected<Array> readTensor(const json::Value &Entry, StringRef Name,
                                  StringRef Data) {
  std::string TypeName;
  std::vector<int64_t> Shape, Offsets;
  json::Path::Root Root;
  json::ObjectMapper Fields(Entry, Root);
  if (!Fields || !Fields.map("dtype", TypeName) ||
      !Fields.map("shape", Shape) || !Fields.map("data_offsets", Offsets))
    return damaged("tensor '" + Name + "': " + toString(Root.getError()));
  auto *Type =
      llvm::find_if(TypeNames, [&](auto T) { return T.second == TypeName; });
  if (Type == std::end(TypeNames))
    return damaged("tensor '" + Name + "' has the unsupported type " +
                   TypeName);
  if (Offsets.size() != 2 || Offsets[0] < 0 || Offsets[1] < Offsets[0])
    return damaged("tensor '" + Name + "' has bad data_offsets");
  if (uint64_t(Offsets[1]) > Data.size())
    return damaged("the file is cut off: tensor '" + Name + "' ends at byte " +
                   Twine(Offsets[1]) + " of " + Twine(Data.size()));

  uint64_t Bytes = toDLPack(Type->first).bits / 8, IfNotEmpty = Bytes;
  for (int64_t Extent : Shape) {
    Bytes = llvm::SaturatingMultiply<uint64_t>(Bytes, Extent);
    IfNotEmpty =
        llvm::SaturatingMultiply<uint64_t>(IfNotEmpty, Extent ? Extent : 1);
  }
  if (IfNotEmpty > INT64_MAX || Bytes != uint64_t(Offsets[1] - Offsets[0]))
    return damaged("the shape of tensor '" + Name + "' does not fit its " +
                   Twine(Offsets[1] - Offsets[0]) + " bytes");
  StringRef Contents = Data.slice(Offsets[0], Offsets[1]);
  if (Type->first == DType::Bool &&
      llvm::any_of(Contents, [](uint8_t B) { return B > 1; }))
    return damaged("tensor '" + Name +
                   "' holds a bool that is neither 0 nor 1");
  return Array(Type->first, Shape, const_cast<char *>(Contents.data()));
}

Expected<std::vector<Array>>
tool::readSafetensors(StringRef File, llvm::ArrayRef<const char *> Names) {
  if (File.size() < 8)
    return damaged("the file is cut off: it has no header");
  uint64_t Length = llvm::support::endian::read64le(File.data());
  if (Length > 100'000'000) // The format's own limit.
    return damaged("not a safetensors file: its header would be over 100 MB");
  if (Length > File.size() - 8)
    return damaged("the file is cut off inside its header");
  StringRef Text = File.substr(8, Length).rtrim(StringRef(" \0", 2));
  if (!isShallow(Text))
    return damaged("the header nests more than 64 levels deep");
  llvm::Expected<json::Value> Header = json::parse(Text);
  if (!Header)
    return damaged("the header is not JSON: " + toString(Header.takeError()));
  const json::Object *Entries = Header->getAsObject();
  if (!Entries)
    return damaged("the header is not a JSON object");

  std::vector<Array> Tensors;
  for (StringRef Name : Names) {
    const json::Value *Entry = Entries->get(Name);
    if (!Entry)
      return damaged("the file has no tensor '" + Name + "'");
    Expected<Array> Tensor = readTensor(*Entry, Name, File.substr(8 + Length));
    if (!Tensor)
      return Tensor.error();
    Tensors.push_back(*Tensor);
  }
  return Tensors;
}

void tool::writeSafetensors(llvm::raw_ostream &OS,
                            llvm::ArrayRef<Array> Tensors,
                            llvm::ArrayRef<const char *> Names) {
  // With the widest types first, every tensor is aligned and there are no gaps.
  auto Order = llvm::to_vector(llvm::seq(Tensors.size()));
  llvm::stable_sort(Order, [&](size_t A, size_t B) {
    return Tensors[A].dtype.bits > Tensors[B].dtype.bits;
  });
  json::Object Entries;
  int64_t End = 0;
  for (size_t I : Order) {
    const Array &T = Tensors[I];
    auto *Type = llvm::find_if(TypeNames, [&](auto Known) {
      return Known.first == fromDLPack(T.dtype);
    });
    int64_t Begin = std::exchange(End, End + T.bytes());
    Entries[Names.empty() ? std::to_string(I) : Names[I]] =
        json::Object{{"dtype", Type->second},
                     {"shape", T.extents()},
                     {"data_offsets", {Begin, End}}};
  }
  std::string Header;
  llvm::raw_string_ostream(Header) << json::Value(std::move(Entries));
  Header.resize(llvm::alignTo(Header.size(), 8), ' ');
  llvm::support::endian::write<uint64_t>(OS, Header.size(),
                                         llvm::endianness::little);
  OS << Header;
  for (size_t I : Order)
    OS.write(Tensors[I].as<char>(), Tensors[I].bytes());
}
