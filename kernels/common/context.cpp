#include <mutex>
#include <utility>

#include "common/context.h"

namespace matchops {
namespace {

std::mutex records_mutex;
std::map<const char*, int64_t> counts;  // by address, which is cheaper than by text
std::vector<DryLaunch> dry_launches;

}  // namespace

Limits& limits() {
  static Limits instance;
  return instance;
}

void record(const char* name) {
  const std::lock_guard lock(records_mutex);
  ++counts[name];
}

std::map<std::string, int64_t> recorded() {
  const std::lock_guard lock(records_mutex);
  std::map<std::string, int64_t> by_name;
  for (const auto& [name, count] : counts) by_name[name] += count;
  return by_name;
}

void note_dry_launch(DryLaunch launch) {
  const std::lock_guard lock(records_mutex);
  dry_launches.push_back(std::move(launch));
}

std::vector<DryLaunch> take_dry_launches() {
  const std::lock_guard lock(records_mutex);
  return std::exchange(dry_launches, {});
}

}  // namespace matchops
