#include "common/binding.h"
#include "matching/products/params.h"

#ifdef MATCHOPS_WITH_CUDA
namespace matchops::products {
namespace {

Operand operand_of(const Tensor& t, int line, int depth) {
  return {static_cast<const float*>(t.data),
          t.stride[0],
          t.stride[1],
          t.stride[line],
          t.stride[depth],
          int(t.size[line])};
}

void run(const Context& context, Tensor first, Tensor second, Tensor out) {
  multiply(context, {first.size[0], int(first.size[1]), int(first.size[3]), operand_of(first, 2, 3),
                     operand_of(second, 3, 2), static_cast<float*>(out.data)});
}

MATCHOPS_BINDINGS(module) { bind(module, "row_products", run); }

}  // namespace
}  // namespace matchops::products
#endif
