#pragma once

#include <sys/types.h>

#include <memory>
#include <vector>

#include "attention.h"
#include "encoder.h"
#include "experts.h"
#include "head_linear.h"
#include "linear.h"
#include "pool.h"
#include "program.h"
#include "recurrent.h"
#include "require.h"
#include "sampler.h"
#include "screen.h"
#include "step.h"

namespace cpu {

// A program, with its caches and thread pool. Not thread-safe.
class Engine {
 public:
  // Attention takes `cache_kernels`, whose format is that of the KV cache.
  Engine(const Kernels& kernels, const Kernels& cache_kernels, int threads, int max_tokens,
         int block_size);
  ~Engine();

  Program& program();
  Program& weights() { return program_; }  // Their values may change after the start, too.
  Pool& pool();
  // Appends an instruction, and allocates the scratch memory that it needs.
  void emit(int opcode, std::span<const char> arguments);
  // The program's memory and its instructions' scratch memory, but not the caches.
  int64_t bytes() const;
  void start(std::span<const CacheGroup> groups, int state_slots);
  void step(const Step& step);
  double profile(std::span<Usage> usage);

 private:
  // The rows that a list of instructions runs on: every token, or a slice of those picked.
  struct Rows {
    int count;
    const int32_t* picked;  // Null for every token.
  };

  struct Tally {
    double seconds = 0;
    Work work;
  };

  void reserve(const Op& op, int max_rows);
  Work work(const Op& op, int rows) const;
  Fetch fetch() const;
  // `first` is the index of the first instruction in `tallies_`.
  void run_all(const std::vector<Op>& ops, Rows rows, const Linear* after, size_t first);
  void tally(size_t number, const Work& work = {});
  bool shrink(const Linear& op, int rows);
  void multiply(const Linear& op, int rows, bool adapted);
  void run(const Embed& op, Rows rows);
  void run(const Input& op, Rows rows);
  void run(const Output& op, Rows rows);
  void run(const Linear& op, Rows rows);
  void run(const ScreenedLinear& op, Rows rows);
  void run(const Lora& op, Rows rows);
  void run(const HeadLinear& op, Rows rows);
  void run(const Route& op, Rows rows);
  void run(const Experts& op, Rows rows);
  void run(const Norm& op, Rows rows);
  void run(const HeadNorm& op, Rows rows);
  void run(const Angles& op, Rows rows);
  void run(const Rope& op, Rows rows);
  void run(const Attention& op, Rows rows);
  void run(const EncoderAttention& op, Rows rows);
  void run(const CausalConv& op, Rows rows);
  void run(const Scan& op, Rows rows);
  void run(const Elementwise& op, Rows rows);
  void run(const ScaleByPosition& op, Rows rows);
  void run(const ReplaceRows& op, Rows rows);
  void run(const Concat& op, Rows rows);
  void run(const Pick& op, Rows rows);
  void run(const PickGroups& op, Rows rows);
  void run(const Exchange& op, Rows rows);

  const Kernels kernels_;
  const int threads_, block_size_;
  Program program_;
  Batch batch_;
  PagedAttention attention_;
  Texts texts_;
  Recurrence recurrence_;
  HeadProducts head_products_;
  Quantizer quantizer_;
  LoraTerms lora_;
  Mixture mixture_;
  Screen screen_;
  std::unique_ptr<Pool> pool_;
  pid_t pool_owner_ = 0;
  Arena arena_, sampler_arena_{/*huge_pages=*/false};  // Most draws touch few pages.
  LinearScratch* linear_scratch_;
  const Linear* upcoming_ = nullptr;  // The matmul after the one that is running, if known.
  bool started_ = false;
  std::vector<Sampler> samplers_;  // Empty if another rank samples.
  Sampling sampling_;
  std::vector<Tally> tallies_;  // Empty until a profile is asked for.
  double tallied_ = 0;          // The time of the last tally.
};

}  // namespace cpu
