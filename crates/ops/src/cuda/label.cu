// Converts float32 class labels to column indices.

constexpr u64 NO_CLASS = ~0ull;
#define NO_LABEL __int_as_float(0x7fc00000)  // NaN, which equals no label

// Mirrors the struct in label.rs.
struct LabelPolicy {
    unsigned *bad_index_flag;
    u64 class_count;
    double ignored_label;  // or NO_LABEL
    bool ignores_negative;

    // Returns NO_CLASS for a label that is ignored or out of range. The latter also sets the flag.
    __device__ u64 to_class(float label) const {
        if (label == ignored_label || (ignores_negative && label < 0)) return NO_CLASS;
        if (label >= 0 && label < 0x1p63f && u64(label) < class_count) return u64(label);
        *bad_index_flag = 1;
        return NO_CLASS;
    }
};
