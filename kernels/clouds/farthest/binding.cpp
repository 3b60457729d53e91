#include "clouds/farthest/params.h"
#include "clouds/shared/binding.h"

namespace matchops::farthest {
namespace {

void run(const Context& context, Tensor x, Tensor lengths, Tensor starts, Tensor index,
         bool lengths_on_host, bool starts_on_host, int count, int64_t start) {
  const ForwardParams p{x.size[0], clouds::cloud_of(context, x, lengths, lengths_on_host),
                        count,     clouds::on_device(context, starts, starts_on_host),
                        start,     static_cast<int64_t*>(index.data)};
  run_on_device(context, p);
}

MATCHOPS_BINDINGS(module) { bind(module, "farthest_points", run); }

}  // namespace
}  // namespace matchops::farthest
