// Catches what the hooks throw, as PyTorch does, and goes on.

#include <stdexcept>
#include <string>

#include "expect.h"

template <class Call>
static bool throws(Call call, char const* words) {
  try {
    call();
  } catch (std::runtime_error const& error) {
    return std::string(error.what()).find(words) != std::string::npos;
  }
  return false;
}

int main() {
  EXPECT(tidegate_set_memory_limit(0, 64 * MIB) == TIDEGATE_OK);

  EXPECT(throws([] { tidegate_alloc(128 * MIB, 0, nullptr); }, "asked for 128"));
  EXPECT(throws([] { tidegate_alloc(1, -1, nullptr); }, "-1 is not a device number"));
  EXPECT(throws([] { tidegate_set_memory_fraction(1.5, 0); }, "not 1.5"));

  void* block = tidegate_alloc(32 * MIB, 0, nullptr);
  // Only the simulated device can be given a stream that does not exist.
  if (tidegate_is_simulated()) {
    EXPECT(throws([&] { tidegate_record_stream(block, reinterpret_cast<tidegate_stream>(&block)); }, "invalid"));
  }
  EXPECT(!throws([&] { tidegate_record_stream(&block, nullptr); }, ""));
  EXPECT(stats().live_bytes == 32 * MIB);
}
