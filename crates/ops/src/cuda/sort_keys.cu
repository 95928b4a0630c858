// The rows that a sort or a selection reads and writes. A key is an unsigned integer whose
// ascending order is the requested order of the values.

constexpr u32 SIGN_BIT = 1u << 31;

// For a kernel that keeps a row of up to TILE_SIZE keys in one block.
template <u32 TILE_SIZE> constexpr u32 TILE_BLOCK_SIZE = TILE_SIZE < 1024 ? 128 : TILE_SIZE / 8;

struct KeyOrder {
    // Whether the values, and the indices in the output, are float32 rather than int32.
    u32 is_float;
    // All ones for descending order, and otherwise 0.
    u32 inversion_mask;

    // -0 equals 0, and NaN is greater than every number.
    __device__ u32 encode_value(u32 bits) const {
        if (!is_float) return bits ^ SIGN_BIT ^ inversion_mask;
        const float value = __uint_as_float(bits);
        bits = value != value ? ~SIGN_BIT : value == 0 ? 0 : bits;
        return bits ^ (int(bits) >> 31 | SIGN_BIT) ^ inversion_mask;
    }
    __device__ u32 decode_key(u32 key) const {
        key ^= inversion_mask;
        return key ^ (is_float && key < SIGN_BIT ? ~0u : SIGN_BIT);
    }
};

struct SortInput {
    const u32 *values;
    // Null, or the index to report for each value. They ascend within a row.
    const u32 *indices;
    // Null, or for each row which of its groups of `len` values is read.
    const float *groups;
    u32 *bad_index_flag;
    u64 row_count;
    u32 row_stride, len;
    KeyOrder order;
};

struct InputRow {
    const u32 *values, *indices;
    u32 first_index = 0;
    KeyOrder order;

    __device__ InputRow(const SortInput &input, u64 row) : order(input.order) {
        if (input.groups) {
            const float group = input.groups[row];
            if (group >= 0 && group < input.row_stride / input.len)
                first_index = u32(group) * input.len;
            else *input.bad_index_flag = 1;
        }
        values = input.values + row * input.row_stride + first_index;
        indices = input.indices ? input.indices + row * input.row_stride : nullptr;
    }
    __device__ u32 load_key(u32 i) const { return order.encode_value(values[i]); }
    __device__ u32 load_index(u32 i) const { return indices ? indices[i] : first_index + i; }
};

// The first `len` entries of each sorted row.
struct SortOutput {
    // `values` may be null.
    u32 *values, *indices;
    u64 len;

    __device__ void store_entry(KeyOrder order, u64 row, u32 i, u32 key, u32 index) const {
        if (i >= len) return;
        if (values) values[row * len + i] = order.decode_key(key);
        indices[row * len + i] = order.is_float ? __float_as_uint(float(index)) : index;
    }
};

// Divides each row among `count` consecutive blocks, which take `len` keys each.
struct RowChunks {
    u32 count, len;

    __device__ u32 get_row() const { return blockIdx.x / count; }
    __device__ u32 get_index() const { return blockIdx.x % count; }
    __device__ u32 get_start() const { return get_index() * len; }
    __device__ u32 get_len(const SortInput &input) const {
        return min(len, input.len - get_start());
    }

    // Calls `visit` with each key of this block's chunk, in any order.
    template <u32 BLOCK_SIZE, class F>
    __device__ void visit_keys(const SortInput &input, F visit) const {
        constexpr u32 ITEMS_PER_THREAD = 16;
        const InputRow row(input, get_row());
        const u32 end = get_start() + get_len(input);
        for (u32 start = get_start(); start < end; start += BLOCK_SIZE * ITEMS_PER_THREAD) {
            u32 keys[ITEMS_PER_THREAD];
            FOR_BLOCK_STRIPED(k, j) keys[k] = row.load_key(min(start + j, end - 1));
            FOR_BLOCK_STRIPED(k, j) if (start + j < end) visit(keys[k]);
        }
    }
};
