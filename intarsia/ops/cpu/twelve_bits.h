// bfloat16 weights in 12 bits each, with no loss. A decode waits for memory, and these are a quarter less of it.
//
// A weight's high byte is its sign and most of its exponent, and nearly all of a panel's weights share 16 high bytes.
// So the panel keeps each low byte, and a 4-bit code into a table of those 16. The few other weights are on a list.
// If the list would overflow, the code is half of the high byte, and the panel's side array has the other half.
// Otherwise nothing touches the side array, and it takes no physical memory.

#pragma once

#include <array>

#include "panels.h"

namespace {

// A slice is one vector of codes, two to a byte, and two vectors of low bytes.
class TwelveBitPanel : public Cursor<3 * kVecBytes> {
 public:
  using Element = uint16_t;

  struct Slice {
    Words words[kPanelVecs];
    INLINE Words pairs(int v) const { return words[v]; }
    INLINE Vec floats(int depth, int v) const { return (Vec)(depth ? words[v] & 0xffff0000u : words[v] << 16); }
  };

  static int64_t bytes(int64_t slices) { return header_bytes(slices) + slices * kSliceBytes; }
  static int64_t side_bytes(int64_t slices) { return slices * kVecBytes; }

  static void pack(PanelSource<uint16_t> source, uint8_t* panel, uint8_t* side) {
    thread_local Scratch scratch;
    int64_t slices = source.slices();
    int64_t count = slices * kSliceWeights;
    uint16_t* weights = scratch.take<uint16_t>(count);
    source.copy_in_pairs(weights);

    Header& header = *reinterpret_cast<Header*>(panel);
    std::memset(panel, 0, header_bytes(slices));
    header.is_coded = choose_table(weights, count, header.table) <= max_outliers(slices);
    std::array<uint8_t, 256> code_of;
    for (int high = 0; high < 256; ++high) code_of[high] = header.is_coded ? kNoCode : high;
    for (int code = 0; header.is_coded && code < kCodes; ++code) code_of[header.table[code]] = code;

    Outlier* outlier = reinterpret_cast<Outlier*>(&header + 1);
    for (int64_t slice = 0; slice < slices; ++slice, weights += kSliceWeights) {
      uint8_t* packed = panel + header_bytes(slices) + slice * kSliceBytes;
      uint8_t codes[kSliceWeights];
      UNROLL for (int run = 0; run < kSliceWeights; run += kRun)
        UNROLL for (int i = 0; i < kRun; ++i) {
          packed[kVecBytes + place_of(run) + i] = weights[run + i];
          codes[place_of(run) + i] = code_of[weights[run + i] >> 8];
        }
      Bytes first = load<Bytes>(codes);
      Bytes last = load<Bytes>(codes + kVecBytes);
      store(packed, Bytes((first & 15) | last << 4));
      if (!header.is_coded) {
        store(side + slice * kVecBytes, Bytes(first >> 4 | (last & 0xf0)));
      } else if (std::memchr(codes, kNoCode, kSliceWeights)) {
        for (int i = 0; i < kSliceWeights; ++i)
          if (code_of[weights[i] >> 8] == kNoCode) *outlier++ = {int16_t(slice), uint8_t(i), uint8_t(weights[i] >> 8)};
      }
    }
    *outlier = {kNoSlice, 0, 0};
  }

  INLINE TwelveBitPanel(const uint8_t* panel, const uint8_t* side, int64_t slices)
      : Cursor{panel + header_bytes(slices)} {
    const Header& header = *reinterpret_cast<const Header*>(panel);
    table_ = in_every_run(header.table);
    outlier_ = reinterpret_cast<const Outlier*>(&header + 1);
    side_ = header.is_coded ? nullptr : side;
  }

  INLINE Slice next() {
    const uint8_t* packed = advance();
    Bytes codes = load<Bytes>(packed);
    Bytes high[] = {codes & 15, (Bytes)((Words)codes >> 4) & 15};
    if (__builtin_expect(side_ != nullptr, false)) {
      Words halves = load<Words>(side_ + slice_ * kVecBytes);
      high[0] |= (Bytes)(halves << 4) & 0xf0;
      high[1] |= (Bytes)halves & 0xf0;
    } else {
      UNROLL for (int half = 0; half < 2; ++half) high[half] = look_up(table_, high[half]);
    }
    if (__builtin_expect(outlier_->slice == slice_, false)) {
      uint8_t patched[kSliceWeights];
      UNROLL for (int half = 0; half < 2; ++half) store(patched + half * kVecBytes, high[half]);
      for (; outlier_->slice == slice_; ++outlier_) patched[place_of(outlier_->weight)] = outlier_->high;
      UNROLL for (int half = 0; half < 2; ++half) high[half] = load<Bytes>(patched + half * kVecBytes);
    }
    ++slice_;

    Slice slice;
    UNROLL for (int half = 0; half < 2; ++half) {
      Bytes low = load<Bytes>(packed + (1 + half) * kVecBytes);
      slice.words[2 * half] = interleave_first(low, high[half]);
      slice.words[2 * half + 1] = interleave_last(low, high[half]);
    }
    return slice;
  }

  INLINE Vec scaled(Vec sums, int) const { return sums; }

 private:
  static constexpr int kCodes = 16;
  static constexpr uint8_t kNoCode = 255;
  static constexpr int kSliceWeights = 2 * kPanel;
  static constexpr int kRun = 8;  // weights whose bytes stay together
  static constexpr int16_t kNoSlice = -1;

  struct Header {
    uint8_t table[kCodes];
    uint32_t is_coded;
  };

  // The list follows the header, in the order of the slices, and ends with kNoSlice.
  struct Outlier {
    int16_t slice;
    uint8_t weight, high;
  };

  // Trained matrices have about a tenth as many.
  static int64_t max_outliers(int64_t slices) { return slices > INT16_MAX ? 0 : 8 + slices * kSliceWeights / 512; }

  static int64_t header_bytes(int64_t slices) {
    return round_up(sizeof(Header) + (max_outliers(slices) + 1) * sizeof(Outlier), kCacheLineBytes);
  }

  // Where the bytes of a slice's weight go, so that interleaving them restores the order.
  static constexpr int place_of(unsigned weight) {
    unsigned v = weight / (2 * kLanes);
    unsigned run = weight % (2 * kLanes) / kRun;
    return v / 2 * kVecBytes + (2 * run + v % 2) * kRun + weight % kRun;
  }

  // The commonest high bytes. Returns how many weights have another.
  static int64_t choose_table(const uint16_t* weights, int64_t count, uint8_t* table) {
    constexpr int kTallies = 4;  // one would make each increment wait for the last
    std::array<uint32_t, 256> tallies[kTallies] = {};
    for (int64_t i = 0; i < count; i += kTallies)
      UNROLL for (int tally = 0; tally < kTallies; ++tally) ++tallies[tally][weights[i + tally] >> 8];
    std::array<uint32_t, 256> uses = {};
    for (const auto& tally : tallies)
      for (int high = 0; high < 256; ++high) uses[high] += tally[high];

    for (int code = 0; code < kCodes; ++code) {
      uint32_t* commonest = std::max_element(uses.begin(), uses.end());
      table[code] = commonest - uses.begin();
      count -= *commonest;
      *commonest = 0;
    }
    return count;
  }

  Bytes table_;
  const Outlier* outlier_;
  const uint8_t* side_;  // null if the panel is coded
  int slice_ = 0;
};

}  // namespace
