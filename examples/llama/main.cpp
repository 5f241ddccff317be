//===- main.cpp - Generates tokens with a Llama model ---------------------===//
#include "Generator.h"
#include <charconv>
#include <chrono>
#include <getopt.h>
#include <sstream>

using namespace llama;
using std::to_string;

static constexpr char Usage[] =
    R"(usage: example-llama FOLDER --prompt ID,ID,... --steps N [OPTIONS]

FOLDER is what save_pretrained of transformers writes for a Llama model. The
last line of the output is the ids of the N new tokens.

  --temperature T         0, the default, takes the likeliest token
  --top-k K               Samples from the K likeliest tokens
  --top-p P               Samples from the fewest whose probabilities reach P
  --seed N                Of the sampler (default 0)
  --four-bit              Quantises the layers' matrices
  --device auto|cuda|sim  auto, the default, takes a GPU if there is one
  --cache N               The positions in the cache (default: enough)
  --layers-per-call N     The layers that are compiled together (default 4)
  --chunk N               The most tokens that prefill takes at once (default 4096)
)";

namespace {
struct UsageError : std::runtime_error {
  using runtime_error::runtime_error;
};

struct CommandLine : Request {
  std::filesystem::path Folder;
  std::string Device = "auto";
  bool FourBit = false;
};

class Stopwatch {
public:
  /// The seconds since the last lap.
  double lap() {
    Clock::time_point Start = std::exchange(Last, Clock::now());
    return std::chrono::duration<double>(Last - Start).count();
  }

private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point Last = Clock::now();
};
} // namespace

template <typename T>
static T parseNumber(const std::string &Option, const std::string &Text,
                     T Least, T Most) {
  T Value = 0;
  const char *End = Text.data() + Text.size();
  auto [Stop, Failure] = std::from_chars(Text.data(), End, Value);
  if (Failure == std::errc() && Stop == End && Value >= Least && Value <= Most)
    return Value;
  std::ostringstream Message;
  Message << "--" << Option << " takes " << Least << " to " << Most << ", not '"
          << Text << "'";
  throw UsageError(Message.str());
}

static std::vector<int64_t> parsePrompt(const std::string &Text) {
  std::vector<int64_t> Tokens;
  std::istringstream Items(Text + ",");
  for (std::string Item; std::getline(Items >> std::ws, Item, ',');) {
    const char *End = Item.data() + Item.size();
    auto [Stop, Failure] =
        std::from_chars(Item.data(), End, Tokens.emplace_back());
    if (Failure != std::errc() || Stop != End)
      throw UsageError("--prompt takes token ids with commas, and '" + Item +
                       "' is not one");
  }
  return Tokens;
}

static void setOption(CommandLine &Line, const std::string &Name,
                      const std::string &Text) {
  if (Name == "prompt")
    Line.Prompt = parsePrompt(Text);
  else if (Name == "steps")
    Line.Steps = parseNumber<int64_t>(Name, Text, 0, MaxExtent);
  else if (Name == "temperature")
    Line.How.Temperature = parseNumber<double>(Name, Text, 0, 1e6);
  else if (Name == "top-k")
    Line.How.TopK = parseNumber<int64_t>(Name, Text, 0, INT64_MAX);
  else if (Name == "top-p")
    Line.How.TopP = parseNumber<double>(Name, Text, 0, 1);
  else if (Name == "seed")
    Line.How.Seed = parseNumber<uint32_t>(Name, Text, 0, UINT32_MAX);
  else if (Name == "four-bit")
    Line.FourBit = true;
  else if (Name == "cache")
    Line.Room = parseNumber<int64_t>(Name, Text, 1, MaxExtent);
  else if (Name == "chunk")
    Line.MaxChunk = parseNumber<int64_t>(Name, Text, 1, MaxExtent);
  else if (Name == "layers-per-call")
    Line.LayersPerCall = parseNumber<int64_t>(Name, Text, 1, MaxExtent);
  else if (Text == "auto" || Text == "cuda" || Text == "sim")
    Line.Device = Text;
  else
    throw UsageError("--device takes auto, cuda or sim, not '" + Text + "'");
}

/// Exits on --help, and on options that getopt has complained of.
static CommandLine parseCommandLine(int Argc, char **Argv) {
  std::vector<option> Options = {{"help", no_argument, nullptr, 'h'},
                                 {"four-bit", no_argument, nullptr, 0}};
  for (const char *Name :
       {"prompt", "steps", "temperature", "top-k", "top-p", "seed", "device",
        "cache", "chunk", "layers-per-call"})
    Options.push_back({Name, required_argument, nullptr, 0});
  Options.push_back({});

  CommandLine Line;
  Line.Steps = -1;
  for (int Index, Found;
       (Found = getopt_long(Argc, Argv, "h", Options.data(), &Index)) != -1;) {
    if (Found) {
      std::fputs(Usage, Found == 'h' ? stdout : stderr);
      std::exit(Found == 'h' ? 0 : 2);
    }
    setOption(Line, Options[Index].name, optarg ? optarg : "");
  }
  if (optind + 1 != Argc || Line.Prompt.empty() || Line.Steps < 0)
    throw UsageError("give one folder, --prompt and --steps");
  Line.Folder = Argv[optind];
  return Line;
}

/// Checks \p R against the model, and chooses its cache if it names none.
static void fitRequest(const Config &C, Request &R) {
  for (int64_t Token : R.Prompt)
    if (Token < 0 || Token >= C.Vocabulary)
      throw std::runtime_error("the prompt's token id " + to_string(Token) +
                               " is out of range: the vocabulary has " +
                               to_string(C.Vocabulary) + " tokens");
  int64_t Length = R.Prompt.size() + R.Steps;
  if (!R.Room)
    R.Room = std::clamp<int64_t>(powerOfTwoCeil(Length), 32, MaxExtent);
  if (Length > R.Room)
    throw std::runtime_error(
        "the cache is too small: it holds " + to_string(R.Room) +
        " positions, and the prompt's " + to_string(R.Prompt.size()) +
        " tokens and " + to_string(R.Steps) + " steps need " +
        to_string(Length));
  if (Length > C.TrainedPositions)
    std::fprintf(stderr,
                 "warning: %ld tokens are more than the %ld that "
                 "max_position_embeddings allows for\n",
                 Length, C.TrainedPositions);
}

static void run(CommandLine Line) {
  Config C = readConfig(Line.Folder / "config.json");
  fitRequest(C, Line);
  weft::Context Owner;
  DLDevice Device = Line.Device == "auto"   ? Owner.bestDevice()
                    : Line.Device == "cuda" ? weft::gpu()
                                            : weft::Host;
  std::printf("device:  %s\n", check(Owner.describe(Device)).Name);

  Stopwatch Watch;
  Weights W = loadWeights(Line.Folder, C, Line.FourBit, Owner, Device);
  Generator Model(C, W, Line, Owner);
  std::printf("load:    %.3f s\n", Watch.lap());

  WeftCacheInfo Before = Owner.cache();
  Model.compile();
  std::printf("compile: %.3f s, %lu functions compiled and %lu from disk\n",
              Watch.lap(), Owner.cache().Compiled - Before.Compiled,
              Owner.cache().FromDisk - Before.FromDisk);

  Model.prefill();
  std::printf("prefill: %.3f s, %zu tokens, %zu MiB of workspace\n",
              Watch.lap(), Line.Prompt.size() - 1,
              Model.workspaceBytes() >> 20);

  std::vector<int64_t> Tokens = Model.decode();
  double Seconds = Watch.lap();
  std::printf("decode:  %.3f s, %zu tokens, %.1f tokens a second\n", Seconds,
              Tokens.size(), Tokens.size() / Seconds);

  for (size_t I = 0; I < Tokens.size(); ++I)
    std::printf("%s%ld", I ? "," : "", Tokens[I]);
  std::printf("\n");
}

int main(int Argc, char **Argv) {
  try {
    run(parseCommandLine(Argc, Argv));
    return 0;
  } catch (const UsageError &Failure) {
    std::fprintf(stderr, "error: %s; see --help\n", Failure.what());
    return 2;
  } catch (const std::bad_alloc &) {
    std::fputs("error: the host is out of memory\n", stderr);
    return 1;
  } catch (const std::exception &Failure) {
    std::fprintf(stderr, "error: %s\n", Failure.what());
    return 1;
  }
}
