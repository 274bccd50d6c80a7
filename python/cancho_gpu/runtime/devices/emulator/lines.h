// The primitives of `print` and `assert`. They build up a line, and then print it or stop the launch.
namespace cancho_emulator {

extern "C" {
int snprintf(char*, size_t, const char*, ...) noexcept;
void* realloc(void*, size_t) noexcept;
int puts(const char*);
int fflush(void*);
}

struct Line {
    char* text;
    size_t length, capacity;

    template <typename T>
    void append(const char* format, T value) {
        constexpr size_t kLongestPiece = 32;
        if (length + kLongestPiece > capacity) {
            capacity = 2 * capacity + kLongestPiece;
            text = (char*)realloc(text, capacity);
            require(text != nullptr, "a printed line does not fit in memory");
        }
        length += snprintf(text + length, kLongestPiece, format, value);
    }

    // Gives the text, which lasts until the next line is begun.
    const char* finish() {
        append("%s", "");
        length = 0;
        return text;
    }
};

static thread_local Line line;

static inline void append_float(const char* format, double x) {
    x == x ? line.append(format, x) : line.append(" %s", "nan");  // whatever its sign
}

}  // namespace cancho_emulator

static inline void cancho_line_text(unsigned bytes) { cancho_emulator::line.append("%.4s", (const char*)&bytes); }
static inline void cancho_line_number_i64(long long x) { cancho_emulator::line.append(" %lld", x); }
static inline void cancho_line_number_u64(unsigned long long x) { cancho_emulator::line.append(" %llu", x); }
static inline void cancho_line_number_f32(float x) { cancho_emulator::append_float(" %.9g", x); }
static inline void cancho_line_number_f64(double x) { cancho_emulator::append_float(" %.17g", x); }
static inline void cancho_line_number_f64(unsigned long bits) {  // a software f64
    double x;
    __builtin_memcpy(&x, &bits, sizeof x);
    cancho_line_number_f64(x);
}

// The text is copied, because other threads may yet print.
static inline void cancho_line_fail() {
    using namespace cancho_emulator;
    static thread_local char failure[512];
    snprintf(failure, sizeof failure, "%s", line.finish());
    require(false, failure);
}

static inline void cancho_line_print() {
    cancho_emulator::puts(cancho_emulator::line.finish());
    cancho_emulator::fflush(nullptr);
}
