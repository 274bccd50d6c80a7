#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace cancho::ascend {

// A floating-point format of 16 bits, by the bits of its fraction.
struct NarrowFloat {
    int fraction_bits;

    int bias() const { return (1 << (14 - fraction_bits)) - 1; }

    float value(uint16_t bits) const {
        const int one = 1 << fraction_bits;
        const int exponent = (bits & 0x7fff) >> fraction_bits, fraction = bits & (one - 1);
        const float size =
            exponent > 2 * bias()
                ? (fraction ? NAN : INFINITY)
                : std::ldexp(static_cast<float>(exponent ? fraction + one : fraction),
                             std::max(exponent, 1) - bias() - fraction_bits);
        return bits >> 15 ? -size : size;
    }

    // Rounds to the nearest, and a tie to even.
    uint16_t bits(float number) const {
        if (std::isnan(number)) return 0x7fff;
        const int sign = std::signbit(number) ? 0x8000 : 0;
        const int exponent = std::max(std::ilogb(number), 1 - bias());
        if (exponent > bias())
            return static_cast<uint16_t>(sign | (2 * bias() + 1) << fraction_bits);
        // The leading one, and any carry, add to the exponent's field.
        const long significand = std::lrint(std::ldexp(std::abs(number), fraction_bits - exponent));
        return static_cast<uint16_t>(sign |
                                     (((exponent + bias() - 1) << fraction_bits) + significand));
    }
};

constexpr NarrowFloat kFloat16{10}, kBFloat16{7};

}  // namespace cancho::ascend
