#include "packed.h"

#include <unistd.h>

#include <bit>
#include <cerrno>
#include <cstring>
#include <system_error>

namespace cpu {
namespace {

// Linux can map a file in huge pages only if it was written in pieces of their size.
constexpr int64_t kPiece = 2 << 20;

struct Entry {
  int64_t size;
  uint64_t checksum;
};

// Fletcher's checksum, on eight lanes of 64 bits, so that it keeps up with memory.
uint64_t checksum(const char* data, int64_t size, uint64_t seed) {
  uint64_t sums[8] = {}, sums_of_sums[8] = {};
  for (const char* end = data + size; data < end; data += kLine) {
    uint64_t words[8];
    std::memcpy(words, data, kLine);
    for (int i = 0; i < 8; ++i) sums_of_sums[i] += sums[i] += words[i] ^ words[i] >> 32;
  }
  for (int i = 0; i < 8; ++i) {
    for (const uint64_t part : {sums[i], sums_of_sums[i]})
      seed = std::rotl((seed ^ part) * 0x9e3779b97f4a7c15, 29);
  }
  return seed;
}

int64_t table_bytes(const Matrix& matrix) { return round_up(matrix.strips * sizeof(Entry), kLine); }

}  // namespace

void RecordWriter::add(uint64_t key, const Matrix& matrix, std::span<const int64_t> sizes) {
  std::vector<Entry> table(table_bytes(matrix) / sizeof(Entry));
  for (int s = 0; s < matrix.strips; ++s)
    table[s] = {sizes[s], checksum(matrix.strip[s], sizes[s], key + s)};
  append(reinterpret_cast<const char*>(table.data()), table_bytes(matrix));
  for (int s = 0; s < matrix.strips; ++s) append(matrix.strip[s], sizes[s]);
}

void RecordWriter::append(const char* data, int64_t size) {
  for (int64_t count; size > 0; data += count, size -= count) {
    count = least(size, kPiece - std::ssize(pending_));
    pending_.insert(pending_.end(), data, data + count);
    if (std::ssize(pending_) == kPiece) flush();
  }
}

void RecordWriter::flush() {
  for (size_t done = 0; done < pending_.size();) {
    const ssize_t count = write(file_, &pending_[done], pending_.size() - done);
    if (count < 0 && errno != EINTR) throw std::system_error(errno, std::generic_category());
    done += most<ssize_t>(count, 0);
  }
  pending_.clear();
}

Record open_record(Pool& pool, uint64_t key, std::span<const char> data, const Matrix& matrix) {
  Record record{table_bytes(matrix), {}};
  if (record.bytes > std::ssize(data)) return {};
  std::vector<Entry> table(matrix.strips);
  std::memcpy(table.data(), data.data(), table.size() * sizeof(Entry));
  for (int s = 0; s < matrix.strips; ++s) {
    const int64_t size = table[s].size, room = std::ssize(data) - record.bytes;
    if (size <= 0 || size > least(strip_bytes(matrix), room) || size % kLine) return {};
    matrix.strip[s] = &data[record.bytes];
    record.sizes.push_back(size);
    record.bytes += size;
  }
  std::atomic<bool> whole = true;
  pool.run(matrix.strips, [&](int s, int) {
    if (checksum(matrix.strip[s], table[s].size, key + s) != table[s].checksum) whole = false;
  });
  return whole ? record : Record{};
}

}  // namespace cpu
