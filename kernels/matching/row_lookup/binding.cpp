#include "common/binding.h"
#include "matching/row_lookup/params.h"

namespace matchops::row_lookup {
namespace {

Problem problem_of(const Tensor& rows, const Tensor& position, int levels, int radius,
                   double scale) {
  const auto size = [&](int dim) { return int(rows.size[dim]); };
  return {rows.size[0], size(1), size(2), size(3),        size(4),
          levels,       radius,  scale,   Rows::of(rows), Map::of(position)};
}

void run_forward(const Context& context, Tensor rows, Tensor position, Tensor out, int levels,
                 int radius, double scale) {
  run_on_device(context,
                ForwardParams{problem_of(rows, position, levels, radius, scale), Map::of(out)});
}

void run_backward(const Context& context, Tensor rows, Tensor position, Tensor grad_out,
                  Tensor grad_rows, Tensor grad_position, int levels, int radius, double scale) {
  run_on_device(context,
                BackwardParams{problem_of(rows, position, levels, radius, scale), Map::of(grad_out),
                               Rows::of(grad_rows), Map::of(grad_position), false});
}

void run_sum(const Context& context, Tensor grad_rows, std::vector<Tensor> lookups, int levels,
             int radius, double scale, bool add) {
  run_on_device(context, SumParams{problem_of(grad_rows, {}, levels, radius, scale),
                                   Lookups::of(lookups), Rows::of(grad_rows), add});
}

MATCHOPS_BINDINGS(module) {
  bind(module, "row_lookup", run_forward);
  bind(module, "row_lookup_backward", run_backward);
  bind(module, "row_lookup_sum", run_sum);
}

}  // namespace
}  // namespace matchops::row_lookup
