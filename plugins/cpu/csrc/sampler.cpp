#include "sampler.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "noise.h"

namespace cpu {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLeastWeight = std::numeric_limits<float>::min();
constexpr float kLargest = std::numeric_limits<float>::max();
// Logits that are this many temperatures apart get different weights.
constexpr float kNoTie = 1e-3f;
constexpr int kMostLeaders = 128;
// The search for the top-p threshold ends with this few weights left, or within this ratio.
constexpr float kWorthRanking = 256, kCloseEnough = 1.001f;

constexpr auto ranks_before = [](const auto& a, const auto& b) {
  return a.value > b.value || (a.value == b.value && a.token < b.token);
};

// The index with the largest log(weight) + noise, among weights of at least `floor`.
int gumbel_max(const float* weights, const float* noise, int count, float floor) {
  int winner = 0;
  float best = -kInfinity;
  for (int i = 0; i < count; ++i) {
    if (weights[i] < floor) continue;
    const float score = std::log(weights[i]) + noise[i];
    if (score > best) best = score, winner = i;
  }
  return winner;
}

}  // namespace

Sampler::Sampler(const Kernels& kernels, int vocabulary, Arena& arena)
    : kernels_(kernels),
      vocabulary_(vocabulary),
      padded_(round_up(vocabulary, kChunk)),
      logits_(arena.array<float>(padded_)),
      weights_(arena.array<float>(padded_)),
      sums_(arena.array<float>(padded_ / kChunk)),
      noise_(arena.array<float>(padded_ / kChunk + kChunk)),
      counts_(arena.array<int32_t>(vocabulary)),
      candidates_(arena.array<Candidate>(padded_)) {}

void Sampler::run(const Sampling& sampling, int row, const float* logits) {
  const Draw& draw = sampling.draws[row];
  if (!sampling.logits.empty()) {
    std::copy_n(logits, vocabulary_, &sampling.logits[int64_t{row} * vocabulary_]);
  }
  float maximum = kernels_.load_logits(logits, vocabulary_, logits_.data());
  int token = draw.token;
  const bool edited = token == kNone && edit(sampling, draw);
  if (edited) maximum = kernels_.load_logits(logits_.data(), vocabulary_, logits_.data());

  if (!std::isfinite(maximum)) {
    token = kNone;
  } else if (token == kNone) {
    token = draw.temperature == 0 ? kernels_.find(logits_.data(), 0, padded_, maximum)
                                  : draw_token(draw, maximum, sampling.noise[row]);
  }
  sampling.chosen[row] = token;
  if (token == kNone || draw.logprobs < 0) return;
  if (edited) maximum = kernels_.load_logits(logits, vocabulary_, logits_.data());
  score(sampling, row, token, maximum);
}

int Sampler::leaders(const Sampling& sampling, int row) {
  const Draw& draw = sampling.draws[row];
  if (!sampling.logits.empty() || draw.logprobs >= 0 || draw.token != kNone) return 0;
  return draw.temperature == 0 ? 1 : draw.top_k <= kMostLeaders ? draw.top_k : 0;
}

void Sampler::find_contenders(const Sampling& sampling, int row, const float* logits,
                              std::span<const char> exact, std::vector<int>& strips) {
  const Draw& draw = sampling.draws[row];
  kernels_.load_logits(logits, vocabulary_, logits_.data());
  // An edit keeps a token's bound above its logit.
  if (edit(sampling, draw)) kernels_.load_logits(logits_.data(), vocabulary_, logits_.data());
  strips.clear();
  if (exact.empty()) {
    const int count = select_largest(logits_.data(), leaders(sampling, row));
    for (int i = 0; i < count; ++i) strips.push_back(candidates_[i].token / kStrip);
    return;
  }
  std::ranges::fill(weights_, -kInfinity);
  for (size_t strip = 0; strip < exact.size(); ++strip) {
    if (exact[strip]) std::copy_n(&logits_[strip * kStrip], kStrip, &weights_[strip * kStrip]);
  }
  const float last = candidates_[select_largest(weights_.data(), leaders(sampling, row)) - 1].value;
  // Top-k keeps a lower logit if its weight rounds to the same.
  const float floor = std::max(last - kNoTie * draw.temperature, -kLargest);
  for (int t = 0; (t = kernels_.find(logits_.data(), t, padded_, floor)) < vocabulary_;) {
    strips.push_back(t / kStrip);
    t = round_up(t + 1, kStrip);
  }
}

// Applies the mask, biases and penalties. Returns whether there were any.
bool Sampler::edit(const Sampling& sampling, const Draw& draw) {
  if (draw.mask >= 0) {
    const uint32_t* words = &sampling.masks[int64_t{draw.mask} * sampling.mask_words()];
    for (int token = 0; token < vocabulary_; ++token) {
      if (!(words[token / 32] >> token % 32 & 1)) logits_[token] = -kInfinity;
    }
  }
  for (int i = draw.bias_start; i < draw.bias_stop; ++i) {
    logits_[sampling.biases[i].token] += sampling.biases[i].value;
  }
  // The lowest bit of a count says that the token was seen at all; the rest, how often as output.
  for (int i = draw.history_start; i < draw.history_stop; ++i) {
    int32_t& count = counts_[sampling.history[i]];
    count = (count | 1) + (i >= draw.output_start ? 2 : 0);
  }
  for (int i = draw.history_start; i < draw.history_stop; ++i) {
    int32_t& count = counts_[sampling.history[i]];
    float& x = logits_[sampling.history[i]];
    if (count) x = x > 0 ? x / draw.repetition_penalty : x * draw.repetition_penalty;
    if (count > 1) x = x - draw.frequency_penalty * (count / 2) - draw.presence_penalty;
    count = 0;
  }
  return draw.mask >= 0 || draw.bias_start < draw.bias_stop ||
         draw.history_start < draw.history_stop;
}

int Sampler::draw_token(const Draw& draw, float maximum, const float* noise) {
  if (!noise) {
    gumbel_noise(draw.seed, draw.position, noise_);
    noise = noise_.data();
  }
  kernels_.weigh(logits_.data(), padded_, maximum, 1 / draw.temperature, weights_.data());
  float floor = std::max(kLeastWeight, draw.min_p);
  if (draw.top_k && select_largest(weights_.data(), draw.top_k) == draw.top_k) {
    floor = std::max(floor, candidates_[draw.top_k - 1].value);
  }
  if (draw.top_p < 1) floor = top_p_floor(draw.top_p, floor);

  kernels_.sum_chunks(weights_.data(), padded_, floor, sums_.data());
  const int chunk = gumbel_max(sums_.data(), noise, sums_.size(), floor);
  return chunk * kChunk +
         gumbel_max(&weights_[chunk * kChunk], noise + sums_.size(), kChunk, floor);
}

// The highest weight threshold that keeps `top_p` of the mass above `floor`. It does not sort.
float Sampler::top_p_floor(float top_p, float floor) {
  const double total = mass(floor);
  double wanted = total * top_p;
  // Weights below this cannot add up to the share that is cut, so they are all cut.
  floor = std::max<float>(floor, std::min((total - wanted) / vocabulary_, 1.0));
  // A pass over all weights costs less than ranking a few hundred, so passes close in on the cut.
  float ceiling = 2;
  double from_floor = total, from_ceiling = 0;
  while (from_floor - from_ceiling > kWorthRanking * floor && ceiling > kCloseEnough * floor) {
    const float middle = std::sqrt(double{floor} * ceiling);
    if (const double upper = mass(middle); upper >= wanted) {
      floor = middle, from_floor = upper;
    } else {
      ceiling = middle, from_ceiling = upper;
    }
  }
  wanted -= from_ceiling;
  Candidate *begin = candidates_.data(), *end = begin;
  for (int t = 0;
       (t = kernels_.find_between(weights_.data(), t, padded_, floor, ceiling)) < padded_; ++t) {
    *end++ = {weights_[t], t};
  }
  while (end - begin > 1) {  // The cut lies within [begin, end).
    Candidate* middle = begin + (end - begin) / 2;
    std::nth_element(begin, middle, end, ranks_before);
    double upper = 0;
    for (const Candidate* c = begin; c < middle; ++c) upper += c->value;
    if (upper >= wanted) {
      end = middle;
    } else {
      wanted -= upper;
      begin = middle;
    }
  }
  return begin < end ? begin->value : floor;
}

double Sampler::mass(float floor) {
  kernels_.sum_chunks(weights_.data(), padded_, floor, sums_.data());
  return std::accumulate(sums_.begin(), sums_.end(), 0.0);
}

// Moves the `count` largest values to the front of the candidates, the least of them last.
// Returns how many there are. One pass, whose floor rises so that few values are looked at.
int Sampler::select_largest(const float* values, int count) {
  count = std::min(count, vocabulary_);
  Candidate *const begin = candidates_.data(), *end = begin;
  const auto trim = [&] {
    std::nth_element(begin, begin + count - 1, end, ranks_before);
    end = begin + count;
  };
  float floor = -kInfinity;
  for (int t = 0; (t = kernels_.find(values, t, padded_, floor)) < vocabulary_; ++t) {
    *end++ = {values[t], t};
    if (end - begin < 2 * count + 64) continue;
    trim();
    // A later equal would rank lower. Subnormals count as zero here, so step over them.
    floor = end[-1].value == 0 ? kLeastWeight : std::nextafter(end[-1].value, kInfinity);
  }
  if (end - begin >= count) trim();
  return end - begin;
}

void Sampler::score(const Sampling& sampling, int row, int token, float maximum) {
  kernels_.weigh(logits_.data(), padded_, maximum, 1, weights_.data());
  const float log_total = std::log(mass(0));
  const float own = logits_[token];
  sampling.logprobs[row] = own - maximum - log_total;
  sampling.ranks[row] = 1 + kernels_.count_above(logits_.data(), padded_, own) +
                        std::count(&logits_[0], &logits_[token], own);

  const int wanted = sampling.draws[row].logprobs;
  const int count = wanted ? select_largest(logits_.data(), wanted) : 0;
  std::sort(candidates_.begin(), candidates_.begin() + count, ranks_before);
  for (int64_t i = 0, at = int64_t{row} * sampling.top; i < count; ++i) {
    sampling.top_tokens[at + i] = candidates_[i].token;
    sampling.top_logprobs[at + i] = candidates_[i].value - maximum - log_total;
  }
}

}  // namespace cpu
