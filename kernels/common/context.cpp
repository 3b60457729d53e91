#include <mutex>

#include "common/context.h"

namespace matchops {
namespace {

std::mutex counts_mutex;
std::map<const char*, int64_t> counts;  // by address, which is cheaper than by text

}  // namespace

Limits& limits() {
  static Limits instance;
  return instance;
}

void record(const char* name) {
  const std::lock_guard lock(counts_mutex);
  ++counts[name];
}

std::map<std::string, int64_t> recorded() {
  const std::lock_guard lock(counts_mutex);
  std::map<std::string, int64_t> by_name;
  for (const auto& [name, count] : counts) by_name[name] += count;
  return by_name;
}

}  // namespace matchops
