// What a search on the CPU must know of each sample before it starts.
#pragma once

#include "clouds/shared/distance.h"
#include "common/cpu.h"

namespace matchops::clouds {

template <class W>
struct Sample {
  State state;
  Scale<W> scale;
};

// An array in scratch memory.
template <class W>
const Sample<W>* measure_samples(const Context& context, const Clouds& clouds) {
  Sample<W>* samples = context.scratch<Sample<W>>(clouds.batch);
  cpu::parallel_for(context, clouds.batch, [&](auto, int64_t sample, int) {
    Bits<W> reach = 0;
    for (const Cloud& cloud : clouds.side) {
      for (int i = 0, length = cloud.length(sample); i < length; ++i) {
        for (int axis = 0; axis < cloud.dims; ++axis) {
          reach = std::max(reach, magnitude_bits(cloud.coordinate<W>(sample, i, axis)));
        }
      }
    }
    const Scale<W> scale = Scale<W>::of(reach);
    samples[sample] = {clouds.state(sample, scale.finite), scale};
  });
  return samples;
}

}  // namespace matchops::clouds
