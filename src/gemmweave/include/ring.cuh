// A place in a ring of slots, and the phase that its barriers are in there.
#pragma once

#include <ptx/ptx.cuh>

namespace gw {

template <int Slots>
struct RingPlace {
  int index = 0, phase = 0;

  GW_DEVICE void advance() {
    if (++index == Slots) index = 0, phase ^= 1;
  }

  GW_DEVICE void skip(u32 count) {
    phase ^= (index + count) / Slots & 1;
    index = (index + count) % Slots;
  }
};

}  // namespace gw
