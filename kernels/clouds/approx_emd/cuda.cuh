// The kernels that run_on_cuda launches before and after the sweeps.
#pragma once

#include "clouds/approx_emd/work.h"
#include "clouds/shared/block.cuh"
#include "common/launch.cuh"

namespace matchops::approx_emd {

template <class W>
void launch_sort(const Context& context, const Work<W>& work);

template <class W>
void launch_plan(const Context& context, const Work<W>& work);

}  // namespace matchops::approx_emd
