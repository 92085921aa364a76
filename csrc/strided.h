// Strided tables as the kernels see them. Shared by the CPU and CUDA kernels; includes no torch header.
// The words unit, period and position are defined in Note [Periods], deepspeed_ext/ops/strided.py.
#pragma once

#include "table.h"

namespace dsx {

struct Period {
  // For gather and scatter, the ascending numbers of the chosen units. For mask, one flag for each unit: -1 keeps it.
  const int32_t* entries;
  int64_t size;   // of entries
  int64_t units;  // in a period
  int64_t width;  // elements in a unit
  int64_t first;  // the position of the buffer's first element, counted from the start of its period

  // These bounds keep every product of the kernels far below 2**63.
  DSX_INLINE bool is_sane() const {
    constexpr int64_t kMost = int64_t{1} << 46;
    return size > 0 && size <= units && units <= INT32_MAX && width > 0 && width <= kMost / units && first >= 0 &&
           first < size * width;
  }
  DSX_INLINE bool rises_at(int64_t i) const {
    return entries[i] >= 0 && entries[i] < (i + 1 < size ? entries[i + 1] : units);
  }
};

// Where a position lies: in which period, at which entry of the table, and how far into that unit.
struct Place {
  int64_t period, entry, inside;
};

DSX_INLINE Place place_of(const Period& table, int64_t position) {
  const int64_t unit = (table.first + position) / table.width;
  return {unit / table.size, unit % table.size, (table.first + position) % table.width};
}

// Moves on by `step`, which is a distance in the form of a Place, without a division.
DSX_INLINE void advance(const Period& table, Place& place, const Place& step) {
  const bool next_unit = (place.inside += step.inside) >= table.width;
  const bool next_period = (place.entry += step.entry + next_unit) >= table.size;
  place.inside -= next_unit ? table.width : 0;
  place.entry -= next_period ? table.size : 0;
  place.period += step.period + next_period;
}

// For gather and scatter: the element at a place, counted from the start of the first period.
DSX_INLINE int64_t element_at(const Period& table, const Place& place) {
  return (place.period * table.units + table.entries[place.entry]) * table.width + place.inside;
}

}  // namespace dsx
