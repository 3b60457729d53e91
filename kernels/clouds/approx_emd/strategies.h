// The CUDA kernels of approx_emd, in the order in which they run.
#pragma once

#include "clouds/approx_emd/work.h"

namespace matchops::approx_emd {

template <class W>
void launch_sort(const Context& context, const Work<W>& work);

template <class W>
void launch_sweeps(const Context& context, const Work<W>& work);

template <class W>
void launch_plan(const Context& context, const Work<W>& work);

void launch_backward(const Context& context, const BackwardParams& params);

}  // namespace matchops::approx_emd
