// Packed matrices in a file, one *record* after another: a table of the strips' sizes and
// checksums, then the strips. A record's `key` stands for whatever its matrix was made from.
#pragma once

#include <span>
#include <vector>

#include "coding.h"
#include "pool.h"

namespace cpu {

// Throws if a write fails.
class RecordWriter {
 public:
  explicit RecordWriter(int file) : file_(file) {}

  void add(uint64_t key, const Matrix& matrix, std::span<const int64_t> sizes);
  void flush();

 private:
  void append(const char* data, int64_t size);

  const int file_;
  std::vector<char> pending_;
};

struct Record {
  int64_t bytes = 0;
  std::vector<int64_t> sizes;  // Bytes in each strip.
};

// Points `matrix.strip` into the record at the start of `data`. The result is empty unless the
// record is intact and has the same key.
Record open_record(Pool& pool, uint64_t key, std::span<const char> data, const Matrix& matrix);

}  // namespace cpu
