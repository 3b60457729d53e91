// Launches a direction's kernels for windows and for whole images.
#pragma once

#include "common/launch.cuh"
#include "sampling/deform2d/tile.cuh"

namespace matchops::deform2d {

// Launches kernel_of(T{}, the cell's bytes as an integral_constant), for up to kMostBytes.
template <int kMostBytes, class Params, class KernelOf>
void launch_tiled(const Context& context, const char* name, const WindowedArgs<Params>& args,
                  KernelOf&& kernel_of) {
  const Tiling& t = args.tiling;
  dispatch_up_to_float32(args.p.dtype, [&](auto type) {
    const auto kernel = t.cell_bytes == 32 ? kernel_of(type, std::integral_constant<int, 32>{})
                        : t.cell_bytes == 64
                            ? kernel_of(type, std::integral_constant<int, 64>{})
                            : kernel_of(type, std::integral_constant<int, kMostBytes>{});
    cuda::launch(context, name, kernel, {t.blocks, t.threads, t.shared_memory}, args);
  });
}

// Returns false, having done nothing, if there is no tiling.
template <class Params, class WindowsKernelOf, class WholeKernelOf>
bool launch_windowed(const Context& context, const Params& p, const char* windows_name,
                     WindowsKernelOf&& windows_kernel_of, const char* whole_name,
                     WholeKernelOf&& whole_kernel_of) {
  const std::optional<Tilings> tilings = choose_tilings(cuda::device_info(context.device), p);
  if (!tilings) return false;
  const auto& [windows, whole] = *tilings;
  bool* scattered = nullptr;
  if (whole) {
    scattered = context.scratch<bool>(1);
    launch_tiled<kThreadBytes, Params>(context, whole_name, {p, *whole, scattered},
                                       whole_kernel_of);
  }
  launch_tiled<128, Params>(context, windows_name, {p, windows, scattered}, windows_kernel_of);
  return true;
}

}  // namespace matchops::deform2d
