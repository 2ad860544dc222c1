// Serves the C interface over standard input and output, so that the tests can drive a build for
// another processor under qemu. A message is a count of blobs, then each blob's size and bytes.
#include <cstdio>
#include <cstring>
#include <string>
#include <vector>

#include "api.h"

using Blob = std::vector<char>;

static int64_t read_number() {
  int64_t number = -1;
  return std::fread(&number, 8, 1, stdin) == 1 ? number : -1;
}

static void write_blob(const void* data, int64_t size) {
  std::fwrite(&size, 8, 1, stdout);
  std::fwrite(data, 1, size, stdout);
}

int main() {
  for (int64_t count; (count = read_number()) > 0;) {
    std::vector<Blob> in(count);
    for (Blob& blob : in) {
      blob.resize(read_number());
      if (std::fread(blob.data(), 1, blob.size(), stdin) != blob.size()) return 1;
    }
    const auto text = [&](int i) { return std::string(in[i].begin(), in[i].end()); };
    const auto number = [&](int i) { return *reinterpret_cast<int64_t*>(in[i].data()); };
    const auto format = [&](int i) { return static_cast<cpu::Format>(number(i)); };
    const auto floats = [&](int i) { return reinterpret_cast<float*>(in[i].data()); };
    const auto engine = [&] { return reinterpret_cast<cpu::Engine*>(number(1)); };

    const std::string name = text(0);
    int64_t result = 0;
    const char* said = "";
    if (name == "instruction_sets") said = cpu_instruction_sets();
    if (name == "declarations") said = cpu_declarations();
    if (name == "error") said = cpu_error();
    if (name == "create") {
      result = reinterpret_cast<int64_t>(
          cpu_create(text(1).c_str(), format(2), format(3), number(4), number(5), number(6)));
    }
    if (name == "destroy") cpu_destroy(engine());
    if (name == "operand_format") result = cpu_operand_format(engine());
    if (name == "prefers_pairs") result = cpu_prefers_pairs(engine());
    if (name == "allocated_bytes") result = cpu_allocated_bytes(engine());
    if (name == "buffer") result = cpu_buffer(engine(), number(2), format(3), number(4), number(5));
    if (name == "vector") result = cpu_vector(engine(), floats(2), number(3));
    if (name == "matrix")
      result =
          cpu_matrix(engine(), number(2), number(3), reinterpret_cast<cpu::Coding*>(in[4].data()));
    if (name == "adapters") {
      result = cpu_adapters(engine(), number(2), number(3), number(4),
                            reinterpret_cast<cpu::AdaptedLayer*>(in[5].data()), number(6));
    }
    if (name == "fill_vector") result = cpu_fill_vector(engine(), number(2), floats(3), number(4));
    if (name == "fill_adapter") {
      result = cpu_fill_adapter(engine(), number(2), number(3), number(4), number(5), floats(6),
                                number(7));
    }
    if (name == "pack")
      result = cpu_pack(engine(), number(2), number(3), in[4].data(), number(5), format(6));
    if (name == "emit") result = cpu_emit(engine(), number(2), in[3].data(), number(4));
    if (name == "start") {
      result = cpu_start(engine(), reinterpret_cast<cpu::CacheGroup*>(in[2].data()), number(3),
                         number(4));
    }
    if (name == "step") {
      result = cpu_step(engine(), reinterpret_cast<cpu::Sizes*>(in[2].data()), in[3].data(),
                        in[4].data());
    }

    write_blob(&result, 8);
    write_blob(said, std::strlen(said));
    if (name == "step") write_blob(in[4].data(), in[4].size());
    std::fflush(stdout);
  }
}
