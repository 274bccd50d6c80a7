// Sections for a CPU that do arithmetic on floats, and convert them. They follow cpu.h.

//: abs_f32
INLINE f32v abs_f32(f32v x) { return (f32v)((i32v)x & INT32_MAX); }

//: abs_f64
INLINE f64v abs_f64(f64v x) { return (f64v)((i64v)x & INT64_MAX); }

//: greater_f32
// `b` if either is NaN.
INLINE f32v greater_f32(f32v a, f32v b) {
#if AVX
    __asm__("vmaxps %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
    return a;
#else
    return select_f32(a > b, a, b);
#endif
}

//: lesser_f32
// `b` if either is NaN.
INLINE f32v lesser_f32(f32v a, f32v b) {
#if AVX
    __asm__("vminps %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
    return a;
#else
    return select_f32(a < b, a, b);
#endif
}

//: fma_f64
INLINE f64v fma_f64(f64v a, f64v b, f64v c) {
#if (LANES == 4 && defined(__FMA__)) || (LANES == 8 && defined(__AVX512F__))
    __asm__("vfmadd231pd %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
    return c;
#else
    return a * b + c;
#endif
}

//: fma_f32
INLINE f32v fma_f32(f32v a, f32v b, f32v c) {
#if AVX
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
    return c;
#elif NEON
    __asm__("fmla %0.4s, %1.4s, %2.4s" : "+w"(c) : "w"(a), "w"(b));
    return c;
#else
    return a * b + c;
#endif
}

//: fused_fma_f64
INLINE f64v fused_fma_f64(f64v a, f64v b, f64v c) {
    for (int lane = 0; lane < LANES; ++lane) c[lane] = __builtin_fma(a[lane], b[lane], c[lane]);
    return c;
}

//: fused_fma_f32
INLINE f32v fused_fma_f32(f32v a, f32v b, f32v c) {
#if AVX || NEON
    return fma_f32(a, b, c);
#else
    for (int lane = 0; lane < LANES; ++lane) c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
    return c;
#endif
}

//: f64h
// Half of an f64v, which is one register.
typedef double f64h __attribute__((vector_size(LANES * 4)));

//: splat_f64h
INLINE f64h splat_f64h(double x) { return (f64h){$half}; }

//: load_f64h
INLINE f64h load_f64h(const void* at) {
    f64h x;
    __builtin_memcpy(&x, at, sizeof x);
    return x;
}

//: half_f64h
INLINE f64h half_f64h(f64v x, int number) { return load_f64h((const f64h*)&x + number); }

//: join_halves
INLINE f64v join_halves(f64h low, f64h high) {
    const f64h halves[2] = {low, high};
    return load_f64(halves);
}

//: fma_f64h
INLINE f64h fma_f64h(f64h a, f64h b, f64h c) {
#if AVX
    __asm__("vfmadd231pd %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
    return c;
#else
    return a * b + c;
#endif
}

//: sqrt_f64
INLINE f64v sqrt_f64(f64v x) {
    for (int lane = 0; lane < LANES; ++lane) x[lane] = __builtin_sqrt(x[lane]);
    return x;
}

//: sqrt_f32
INLINE f32v sqrt_f32(f32v x) {
#if AVX
    __asm__("vsqrtps %1, %0" : "=v"(x) : "v"(x));
#elif NEON
    __asm__("fsqrt %0.4s, %1.4s" : "=w"(x) : "w"(x));
#else
    for (int lane = 0; lane < LANES; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
#endif
    return x;
}

//: scale_f32
// x times two to the whole number n. Needs AVX-512.
INLINE f32v scale_f32(f32v x, f32v n) {
    __asm__("vscalefps %2, %1, %0" : "=v"(x) : "v"(x), "v"(n));
    return x;
}

//: native_to_bf16
// Needs AVX-512 BF16. Subnormal values become zero.
INLINE bf16v native_to_bf16(f32v x) {
    bf16v rounded;
    __asm__("vcvtneps2bf16 %1, %0" : "=v"(rounded) : "v"(x));
    return rounded;
}

//: native_dot_bf16
// Needs AVX-512 BF16. Each lane of `a` and `b` holds two bf16 values.
INLINE f32v native_dot_bf16(f32v sum, u32v a, u32v b) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

//: widen_f16
INLINE f32v widen_f16(f16v x) {
    f32v wide;
#if AVX
    __asm__("vcvtph2ps %1, %0" : "=v"(wide) : "vm"(x));  // from memory, it takes no FMA unit
#elif NEON
    __asm__("fcvtl %0.4s, %1.4h" : "=w"(wide) : "w"(x));
#else
    // Moved into an f32's fields, the value is too small by 2^112, subnormal or not.
    const u32v bits = CONVERT(x, u32v), moved = (bits & 0x7FFF) << 13;
    const u32v special = (u32v)(moved >= 0x7C00 << 13) & 0x7F800000;
    wide = (f32v)((u32v)((f32v)moved * 0x1p112f) | special | (bits & 0x8000) << 16);
#endif
    return wide;
}

//: widen_half
// The low or the high f16 of each lane. Both share the shuffles.
INLINE f32v widen_half(u32v x, int number) {
#if AVX && !AVX512
    const u32v order = {0x05040100, 0x0D0C0908, 0x07060302, 0x0F0E0B0A,
                        0x05040100, 0x0D0C0908, 0x07060302, 0x0F0E0B0A};
    __asm__("vpshufb %2, %1, %0\n vpermq $$0xD8, %0, %0" : "=x"(x) : "x"(x), "xm"(order));
    const union { u32v whole; f16v half[2]; } sorted = {x};
    return widen_f16(sorted.half[number]);
#else
    return widen_f16(CONVERT(x >> 16 * number, f16v));
#endif
}

//: narrow_f16
INLINE f16v narrow_f16(f32v x) {
    f16v narrow;
#if AVX
    __asm__("vcvtps2ph $$0, %1, %0" : "=v"(narrow) : "v"(x));
#elif NEON
    __asm__("fcvtn %0.4h, %1.4s" : "=w"(narrow) : "w"(x));
#else
    // Adding 0.5 rounds a subnormal to its last place; a normal one is rounded on its bits.
    const f32v size = abs_f32(x);
    const u32v bits = (u32v)size, tiny = (u32v)(size + 0.5f) - 0x3F000000;
    const u32v normal = (bits - (112u << 23) + 0xFFF + (bits >> 13 & 1)) >> 13;
    const u32v finite = select_u32(size < 0x1p-14f, tiny, normal);
    const u32v other = select_u32(x == x, splat_u32(0x7C00), splat_u32(0x7E00));
    narrow = CONVERT(select_u32(size < 65536.0f, finite, other) | ((u32v)x >> 16 & 0x8000), f16v);
#endif
    return narrow;
}

//: LIBM
#define LIBM(name)                                                                  \
    static f64v libm_##name##_f64(f64v x) {                                         \
        for (int lane = 0; lane < LANES; ++lane) x[lane] = __builtin_##name(x[lane]); \
        return x;                                                                   \
    }

//: libm_exp_f64
LIBM(exp)

//: libm_log_f64
LIBM(log)

//: libm_tanh_f64
LIBM(tanh)

//: libm_sin_f64
LIBM(sin)

//: libm_cos_f64
LIBM(cos)

//: libm_erf_f64
LIBM(erf)

//: libm_exp2_f64
LIBM(exp2)

//: libm_log2_f64
LIBM(log2)

//: libm_expm1_f64
LIBM(expm1)

//: libm_log1p_f64
LIBM(log1p)

//: libm_pow_f64
static f64v libm_pow_f64(f64v x, f64v y) {
    for (int lane = 0; lane < LANES; ++lane) x[lane] = __builtin_pow(x[lane], y[lane]);
    return x;
}
