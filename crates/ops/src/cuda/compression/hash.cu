// Hashes that expand each int32 id to a row of values.

// Mirrors the struct in hash.rs. Each hash names the `tables` and `constants` that it uses.
struct HashArgs {
    void *output;
    const int *ids, *tables[3];
    u64 count;
    Divisor width, slot_count;
    int constants[2];
    float epsilon;
};

// The remainder as numpy defines it: it has the sign of `modulus`, and is 0 if `modulus` is.
template <class T> __device__ T floor_mod(T value, int modulus) {
    if (modulus == 0 || modulus == -1) return 0;
    const T remainder = value % modulus;
    return remainder != 0 && (remainder < 0) != (modulus < 0) ? remainder + modulus : remainder;
}

struct HashKey {
    int id;
    unsigned slot, column;
};

__device__ int extract_digit(const HashArgs &args, HashKey key) {
    const int base = args.constants[0];
    for (unsigned digit = 0; digit < key.column && key.id != 0; digit++) key.id /= base;
    return key.id % base;
}

// (c[0] + c[1] * term + c[2] * id + c[3] * slot + addend) mod prime. The sum wraps at 64 bits.
__device__ inline int hash_linear(const int *c, int prime, HashKey key, i64 term, unsigned addend) {
    const u64 sum = u64(i64(c[0])) + u64(c[1] * term) + u64(i64(c[2]) * key.id) +
                    u64(i64(c[3]) * key.slot) + addend;
    return floor_mod(i64(sum), prime);
}

// The columns of one block get consecutive indices.
__device__ int hash_robe_index(const HashArgs &args, HashKey key) {
    const int *coefficients = args.tables[0], length = args.constants[0];
    const unsigned block_size = args.constants[1];
    const int hash = hash_linear(coefficients + 1, coefficients[0], key, key.column / block_size,
                                 key.column % block_size);
    return floor_mod(hash, length);
}

__device__ float hash_robe_sign(const HashArgs &args, HashKey key) {
    const int *coefficients = args.tables[0];
    return hash_linear(coefficients + 5, coefficients[0], key, key.column, 0) & 1 ? 1 : -1;
}

// A bucket of the column's hash function. The product wraps at 32 bits, as in numpy.
__device__ inline int hash_to_bucket(const HashArgs &args, int id, unsigned column) {
    const int *slopes = args.tables[0], *biases = args.tables[1], *primes = args.tables[2];
    const int sum = unsigned(id) * slopes[column] + biases[column];
    return floor_mod(floor_mod(sum, primes[column]), args.constants[0]);
}

__device__ float hash_to_uniform(const HashArgs &args, HashKey key) {
    return 2.f * hash_to_bucket(args, key.id, key.column) / (args.constants[0] - 1) - 1;
}

// The Box-Muller transform of two adjacent columns. It needs double precision, because the radius
// magnifies a rounding error in a fraction near 1.
__device__ float hash_to_normal(const HashArgs &args, HashKey key) {
    const double max_bucket = args.constants[0] - 1;
    const double fraction = hash_to_bucket(args, key.id, key.column & ~1u) / max_bucket;
    const double angle = 2 * (hash_to_bucket(args, key.id, key.column | 1) / max_bucket);
    const double radius = sqrt(-2 * log(fmax(fraction, double(args.epsilon))));
    return radius * (key.column & 1 ? sinpi(angle) : cospi(angle));
}

template <auto hash> __global__ void expand_ids(const __grid_constant__ HashArgs args) {
    await_earlier_kernels();
    GRID_STRIDE_LOOP(i, args.count) {
        u64 row = i;
        const unsigned column = args.width.divmod(row);
        const int id = args.ids[row];
        auto value = hash(args, HashKey{id, unsigned(args.slot_count.divmod(row)), column});
        static_cast<decltype(value) *>(args.output)[i] = value;
    }
}
