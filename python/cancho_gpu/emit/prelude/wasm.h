// Sections for WebAssembly with 128-bit SIMD. They replace those of the same names in cpu*.h.

//: lock_line
// A module has one thread.
INLINE void lock_line(int64_t line) {}

//: unlock_line
INLINE void unlock_line(int64_t line) {}

//: any
INLINE int any(mask m) {
    typedef signed char bytes __attribute__((vector_size(16)));
    return __builtin_wasm_any_true_v128((bytes)m);
}

//: sqrt_f32
INLINE f32v sqrt_f32(f32v x) { return __builtin_elementwise_sqrt(x); }

//: sqrt_f64
INLINE f64v sqrt_f64(f64v x) { return __builtin_elementwise_sqrt(x); }

//: fused_fma_f32
// The product is exact in f64. The sum is rounded to odd, so that narrowing it rounds only once.
INLINE f32v fused_fma_f32(f32v a, f32v b, f32v c) {
    const f64v product = CONVERT(a, f64v) * CONVERT(b, f64v), addend = CONVERT(c, f64v);
    const f64v sum = product + addend, part = sum - product;
    const f64v error = (product - (sum - part)) + (addend - part);
    const i64v is_inexact = (error < 0) | (error > 0), is_too_far = (error < 0) != (sum < 0);
    return CONVERT((f64v)(((i64v)sum + (is_inexact & is_too_far)) | (is_inexact & 1)), f32v);
}

//: dot_halves
// Each lane of `a` and `b` holds two i16 values.
INLINE i32v dot_halves(i32v sum, u32v b, u32v a) {
    return sum + __builtin_wasm_dot_s_i32x4_i16x8((halves)a, (halves)b);
}

//: dot_signed
INLINE i32v dot_signed(i32v sum, u32v b, u32v a) {
    sum = dot_halves(sum, (u32v)((halves)b << 8 >> 8), (u32v)((halves)a << 8 >> 8));
    return dot_halves(sum, (u32v)((halves)b >> 8), (u32v)((halves)a >> 8));
}

//: lookup_bytes
// Each byte of `at` is under 16, and picks a byte of the table.
INLINE u32v lookup_bytes(u32v at, uint32_t t0, uint32_t t1, uint32_t t2, uint32_t t3) {
    typedef signed char bytes __attribute__((vector_size(16)));
    return (u32v)__builtin_wasm_swizzle_i8x16((bytes)(u32v){$table}, (bytes)at);
}
